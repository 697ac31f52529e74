"""The trainer that runs the network through JAX, on one machine or several."""

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import Annotated

from annotated_types import Ge

from tpuexp import (
    ConfigError,
    Hardware,
    HostGroup,
    Trainer,
    UserError,
    install_command,
    notify,
    register,
)
from tpuexp.typing import JsonObject

from . import attached
from .devices import gpu_shares
from .slices import own_slice
from .tpu import JAX_RECIPE, one_worker

_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_HOST_KEYS = ("coordinator", "hosts", "host")
_EXAMPLE = "As in: trainer.coordinator=10.0.0.2:8482 trainer.hosts=4 trainer.host=0"
_LONGEST_PREPARATION = 86_400  # seconds that a host may need for its data; a lost one is noticed


@register("jax")
class Jax(Trainer):
    """Every TPU chip or GPU of this machine or of several, or their CPUs, through JAX."""

    # Each host runs the same command. On a TPU slice these three are found by themselves.
    coordinator: str | None = None
    """The HOST:PORT at which host 0 listens."""
    hosts: Annotated[int, Ge(1)] | None = None
    """The number of machines."""
    host: Annotated[int, Ge(0)] | None = None
    """This machine's number, counted from 0."""

    def to_config(self) -> JsonObject:
        """Where a job happened to run is not kept, so its config can be run anywhere."""
        return {key: v for key, v in super().to_config().items() if key not in _HOST_KEYS}

    def host_group(self) -> HostGroup | None:
        missing = [f"trainer.{key}" for key in _HOST_KEYS if getattr(self, key) is None]
        if self.hosts == 1:
            return None
        if len(missing) == len(_HOST_KEYS):
            group = own_slice()
        elif self.coordinator is None or self.hosts is None or self.host is None:
            raise ConfigError(f"Several hosts also need {' and '.join(missing)}.", _EXAMPLE)
        else:
            group = HostGroup(self.coordinator, self.hosts, self.host)
        if group:
            self._check_group(group)
        return group

    def _check_group(self, group: HostGroup) -> None:
        if not re.fullmatch(r"[\w.-]+:\d{1,5}", group.coordinator) or not 0 < group.port < 2**16:
            raise ConfigError(
                f"trainer.coordinator={group.coordinator} is not HOST:PORT.", _EXAMPLE
            )
        if group.host >= group.hosts:
            raise ConfigError(
                f"trainer.host is {group.host}, but it counts from 0 to {group.hosts - 1}."
            )
        if (self.devices or 0) % group.hosts:
            raise ConfigError(
                f"trainer.devices={self.devices} counts over all {group.hosts} hosts, "
                "and does not divide among them."
            )

    def join(self, group: HostGroup) -> None:
        import jax

        if _platform() == "cpu":
            jax.config.update("jax_num_cpu_devices", (self.devices or group.hosts) // group.hosts)
        # It would catch the SIGTERM on which a run saves itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            group.coordinator,
            group.hosts,
            group.host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"{group.bind_address}:{group.port}",
            initialization_timeout=_LONGEST_PREPARATION,
        )

    def check(self) -> None:
        self.host_group()
        if attached.tpu_chips() and not all(map(attached.is_installed, ("jax", "libtpu"))):
            raise UserError(
                "There is a TPU, which JAX cannot drive yet. Install:", f"  {JAX_RECIPE}"
            )
        if not attached.is_installed("jax"):
            raise UserError("trainer=jax needs JAX.", f"To install it: {install_command('jax')}")

    def is_accelerated(self) -> bool:
        return _platform() != "cpu"

    def recipe(self) -> str:
        return JAX_RECIPE

    def environment(self) -> Mapping[str, str]:
        # Named, since JAX would look for a TPU by asking a metadata server, or fall back silently.
        platform = _platform()
        return {
            "KERAS_BACKEND": "jax",
            "JAX_PLATFORMS": platform if platform == "cpu" else f"{platform},cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # workers may share a GPU
        }

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        if attached.tpu_chips():
            return one_worker(workers)
        if not self.host_group():
            return gpu_shares(workers, self.devices)
        if workers > 1:
            raise ConfigError(
                "All hosts train each trial together, so search.workers must be 1.",
                key="search.workers",
            )
        return [{}]

    def connect(self) -> Hardware:
        import jax

        with contextlib.suppress(RuntimeError):  # the devices are open already
            if tf := sys.modules.get("tensorflow"):  # it only feeds the batches, if it is here
                tf.config.set_visible_devices([], "GPU")
            if _platform() == "cpu" and not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", self.devices or 1)
        try:
            hosts = jax.process_count()
            # Host by host, so that each host's share of a batch is one stretch of it.
            per_host = max(self.devices // hosts, 1) if self.devices else None
            devices = [own for host in range(hosts) for own in jax.local_devices(host)[:per_host]]
        except RuntimeError as error:
            raise UserError(
                f"JAX cannot open its devices: {str(error).strip().splitlines()[0][:300]}",
                "`tpuexp doctor` may tell why. To train without them, use trainer=cpu.",
            ) from error
        if hosts > 1 and not jax.distributed.is_initialized():
            raise UserError(
                f"This is one of {hosts} hosts, and the others were not found.", _EXAMPLE
            )
        kind = devices[0].platform
        if kind == "cpu" and attached.nvidia_gpus():
            notify(
                "This machine has a GPU that is not used: pip install 'jax[cuda12]'", warning=True
            )
        description = f"JAX on {len(devices)} × {devices[0].device_kind}"
        return Hardware(
            kind,
            f"{description}, on {hosts} hosts" if hosts > 1 else description,
            strategy=None,
            xla=True,
            precision="bfloat16" if kind == "tpu" else "float32",
            jax_devices=devices,
        )


def _platform() -> str:
    if attached.tpu_chips():
        return "tpu"
    has_cuda = attached.nvidia_gpus() and any(map(attached.is_installed, _CUDA_PLUGINS))
    return "cuda" if has_cuda else "cpu"
