"""Loads TensorFlow: late, quietly, and set up for the trainer's devices."""

import gc
import logging
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module

from tpuexp.catalog.trainer import Hardware, HostGroup, Trainer
from tpuexp.core.errors import ConfigError, UserError, first_line
from tpuexp.core.events import Task

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
# An abort runs no Python, so a second process waits for this one's end and shows what was held.
_SHOW_AFTER_AN_ABORT = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.read(0, 1)
os.lseek(1, max(os.fstat(1).st_size - 8000, 0), os.SEEK_SET)
os.write(2, os.read(1, 8000))
"""


def set_environment() -> None:
    """What must hold before anything, a plugin too, imports TensorFlow."""
    os.environ.setdefault(_LOG_LEVEL, "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Keras's recurrent layers say this of the very mask that they are handed, and use.
    warnings.filterwarnings(
        "ignore", r"Layer \S+ \(of type (Bidirectional|GRU)\) was passed .* mask"
    )
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off on AMD processors, where it nearly doubles convolutions.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def load_tensorflow(environment: Mapping[str, str] | None = None) -> None:
    set_environment()
    for name, value in (environment or {}).items():
        os.environ.setdefault(name, value)
    backend = os.environ["KERAS_BACKEND"] = (environment or {}).get("KERAS_BACKEND", "tensorflow")
    if "keras" in sys.modules and (loaded := sys.modules["keras"].backend.backend()) != backend:
        raise UserError(
            f"This trainer needs Keras on {backend}, but it is loaded on {loaded} already.",
            "A plugin must import Keras and TensorFlow inside its methods, not at its top.",
        )
    if "tensorflow" in sys.modules and "keras" in sys.modules:
        return
    with Task("Loading TensorFlow"), quietly(), _lasting_objects():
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
    trainer.check()
    load_tensorflow(trainer.environment())
    if group is None:
        return open_devices(trainer)
    trainer.join(group)
    return replace(open_devices(trainer), is_first_host=group.host == 0)


def open_devices(trainer: Trainer) -> Hardware:
    """TensorFlow is loaded by now."""
    with quietly():
        hardware = trainer.connect()
    if trainer.devices not in (None, hardware.replicas):
        raise ConfigError(
            f"trainer.devices is {trainer.devices}, but trainer={trainer.name} has "
            f"{hardware.replicas} here: {hardware.description}.",
            key="trainer.devices",
        )
    if hardware.jax_devices:
        from tpuexp.training.engines.compilation_cache import keep_compiled_steps

        keep_compiled_steps()
    if trainer.precision != "auto":
        hardware = replace(hardware, precision=trainer.precision)
    if hardware.kind == "tpu" and hardware.precision == "float16":
        raise ConfigError("A TPU has bfloat16, and no float16.", key="trainer.precision")
    if trainer.xla == "auto" or hardware.kind == "tpu" or hardware.jax_devices:  # all is XLA there
        return hardware
    return replace(hardware, xla=trainer.xla)


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """TensorFlow's modules hold so many objects that each full collection would take a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back what native code writes to stderr: TensorFlow's start-up ignores its log level.

    It is shown if the process dies meanwhile. TF_CPP_MIN_LOG_LEVEL=0 lets it all through.
    """
    if os.environ.get(_LOG_LEVEL) != "3":
        yield
        return
    sys.stderr.flush()
    command = [sys.executable, "-I", "-S", "-c", _SHOW_AFTER_AN_ABORT]
    with (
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
