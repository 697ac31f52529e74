"""Loads TensorFlow and Keras as late and as quietly as possible, and opens the devices."""

import gc
import logging
import os
import platform
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module

from tpuexp.catalog.trainer import Hardware, HostGroup, Trainer
from tpuexp.core.errors import ConfigError, UserError, first_line
from tpuexp.core.events import Task

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_COMPILATION_CACHE_BYTES = 4 * 10**9  # beyond that, JAX drops the least recently used
# An abort runs no Python, so a second process waits for this one's end and shows what was held.
_SHOW_AFTER_AN_ABORT = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.read(0, 1)
os.lseek(1, max(os.fstat(1).st_size - 8000, 0), os.SEEK_SET)
os.write(2, os.read(1, 8000))
"""
# Threads take turns, or one would use a half-imported library, or restore the other's stderr.
_start_up_lock = threading.RLock()


def set_environment() -> None:
    """Set the variables that TensorFlow reads on import, before even a plugin can import it."""
    os.environ.setdefault(_LOG_LEVEL, "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Keras's recurrent layers warn that they drop a mask which they do in fact use.
    warnings.filterwarnings(
        "ignore", r"Layer \S+ \(of type (Bidirectional|GRU)\) was passed .* mask"
    )
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off on AMD processors, where it nearly doubles their speed.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def select_backend(environment: Mapping[str, str] | None = None) -> None:
    """Apply a trainer's environment variables, which choose the backend of Keras."""
    set_environment()
    for name, value in (environment or {}).items():
        os.environ.setdefault(name, value)
    backend = os.environ["KERAS_BACKEND"] = (environment or {}).get("KERAS_BACKEND", "tensorflow")
    if "keras" in sys.modules and (loaded := sys.modules["keras"].backend.backend()) != backend:
        raise UserError(
            f"This trainer needs Keras on {backend}, but it is loaded on {loaded} already.",
            "A plugin must import Keras and TensorFlow inside its methods, not at its top.",
        )


def load_tensorflow(environment: Mapping[str, str] | None = None) -> None:
    """Import TensorFlow and Keras. A run on JAX needs TensorFlow too, for `tf.data`."""
    with _start_up_lock:
        select_backend(environment)
        if not {"tensorflow", "keras"} <= sys.modules.keys():
            _import_tensorflow()


def _import_tensorflow() -> None:
    with Task("Loading TensorFlow"), hold_stderr(), _without_garbage_collection():
        try:
            import_module("tensorflow")
            import_module("keras")
        except ImportError as error:
            raise UserError(
                f"TensorFlow does not load: {first_line(error)}",
                "Install tpuexp again in a new virtual environment.",
            ) from error
    if os.environ[_LOG_LEVEL] == "3":
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)


def connect(trainer: Trainer, group: HostGroup | None = None) -> Hardware:
    """Load the libraries and open the trainer's devices, with the other hosts of `group`."""
    trainer.check()
    load_tensorflow(trainer.environment())
    if group is None:
        return open_devices(trainer)
    trainer.join(group)
    return replace(open_devices(trainer), is_first_host=group.host == 0)


def open_devices(trainer: Trainer) -> Hardware:
    """Connect, and apply the trainer's common keys. The backend must be selected by now."""
    with hold_stderr():
        hardware = trainer.connect()
    if trainer.devices not in (None, hardware.replicas):
        raise ConfigError(
            f"trainer.devices is {trainer.devices}, but trainer={trainer.name} has "
            f"{hardware.replicas} here: {hardware.description}.",
            key="trainer.devices",
        )
    if hardware.jax_devices:
        _enable_compilation_cache()
    if trainer.precision != "auto":
        hardware = replace(hardware, precision=trainer.precision)
    if hardware.kind == "tpu" and hardware.precision == "float16":
        raise ConfigError("A TPU has bfloat16, and no float16.", key="trainer.precision")
    always_uses_xla = hardware.kind == "tpu" or hardware.jax_devices
    if trainer.xla == "auto" or always_uses_xla:
        return hardware
    return replace(hardware, xla=trainer.xla)


def _enable_compilation_cache() -> None:
    """Keep JAX's compiled steps on disk, for later runs and for a worker that is replaced."""
    import jax

    from tpuexp.data import inventory
    from tpuexp.data.cache import digest_of, hold

    folder = inventory.folder_of("compiled") / digest_of(jax.__version__)
    if jax.config.jax_compilation_cache_dir not in (None, "", str(folder)):  # the user's choice
        return
    hold(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only cache is fine, if it has the shards
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the collector off TensorFlow's many objects, or each collection takes a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def hold_stderr() -> Iterator[None]:
    """Hold back what native code writes to stderr: TensorFlow's start-up ignores its log level.

    It is shown if the process dies meanwhile. TF_CPP_MIN_LOG_LEVEL=0 lets it all through.
    """
    if os.environ.get(_LOG_LEVEL) != "3":
        yield
        return
    sys.stderr.flush()
    command = [sys.executable, "-I", "-S", "-c", _SHOW_AFTER_AN_ABORT]
    with (
        _start_up_lock,
        tempfile.TemporaryFile() as held,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=held) as watcher,
    ):
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            watcher.kill()
