"""The contract of a trainer: on which hardware an experiment runs."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Ge

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.fields import Count
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    import jax

Precision = Literal["float32", "bfloat16", "float16"]
Role = Literal["alone", "chief", "worker", "server"]


@dataclass(frozen=True)
class Hardware:
    """The open devices, as `Trainer.connect` returns them."""

    kind: Literal["cpu", "gpu", "tpu"]
    description: str
    strategy: Any
    """The `tf.distribute.Strategy` that runs the network. JAX needs none."""
    xla: bool = False
    """Whether to compile with XLA, unless `trainer.xla` decides."""
    precision: Precision = "float32"
    """The precision to compute in, unless `trainer.precision` decides. Weights stay float32."""
    jax_devices: Sequence["jax.Device"] = ()
    """With these, JAX runs the network. `Trainer.environment` must then set KERAS_BACKEND."""
    is_first_host: bool = True
    """Whether this is `trainer.host=0`. A TPU slice numbers JAX's processes in another order."""

    @property
    def replicas(self) -> int:
        """The number of devices that share a batch."""
        return len(self.jax_devices) or int(self.strategy.num_replicas_in_sync)

    def scope(self) -> AbstractContextManager[object]:
        """Return the context in which new variables are placed on these devices."""
        return nullcontext() if self.jax_devices else self.strategy.scope()


@dataclass(frozen=True)
class HostGroup:
    """The machines of a JAX job, each of which runs the same command."""

    coordinator: str
    """HOST:PORT, where host 0 listens."""
    hosts: int
    host: int
    """This machine's number, from 0."""

    @property
    def address(self) -> str:
        return self.coordinator.rpartition(":")[0]

    @property
    def port(self) -> int:
        return int(self.coordinator.rpartition(":")[2])

    @property
    def bind_address(self) -> str:
        """Where host 0 listens. Its name will not do, since it often resolves to loopback there."""
        is_loopback = self.address == "localhost" or self.address.startswith("127.")
        return self.address if is_loopback else "0.0.0.0"

    def at_port(self, port: int) -> "HostGroup":
        return replace(self, coordinator=f"{self.address}:{port}")


@dataclass(kw_only=True)
class Trainer(Entry):
    """The hardware that an experiment runs on. `trainer=NAME` chooses it."""

    kind = "trainer"

    devices: Count | None = None
    """The number of replicas. On a CPU they are logical devices."""
    precision: Literal["auto"] | Precision = "auto"
    """The type that it computes in. `auto` is bfloat16 on a TPU, and otherwise float32."""
    accumulate: Count = 1
    """The number of micro-batches in a replica's share of a batch."""
    xla: bool | Literal["auto"] = "auto"
    """Whether the train step is compiled with XLA."""
    checkpoint_seconds: Annotated[float, Ge(0)] = 30.0
    """The time between checkpoints, and so the most training that a kill can lose."""
    cache_gb: Annotated[float, Ge(0)] = 20.0
    """The most that all cached outputs of frozen layers may take."""
    profile: bool = False
    """Whether to write a profiler trace of some steps."""
    # Each is a callback's name, or a mapping with `name` and that callback's settings.
    callbacks: list[str | JsonObject] = field(default_factory=list)
    """The callbacks to run during training, each a name or a mapping with `name`."""

    @abstractmethod
    def connect(self) -> Hardware:
        """Open the devices. TensorFlow is loaded by now."""

    def check(self) -> None:
        """Raise `UserError` if the hardware is plainly missing. Do not load TensorFlow here."""

    def attached(self) -> list[str]:
        """List this machine's accelerators of its kind for `tpuexp doctor`, without TensorFlow."""
        return []

    def is_accelerated(self) -> bool:
        """Return whether it will train on a GPU or TPU, as far as is known without TensorFlow."""
        return bool(self.attached())

    def recipe(self) -> str:
        """If it can drive a TPU, return the commands that install what it needs for that."""
        return ""

    def passed_over(self) -> str:
        """If the environment names a TPU pod that it will not use, return the reason."""
        return ""

    def environment(self) -> Mapping[str, str]:
        """Return the environment variables to set before TensorFlow loads."""
        return {}

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        """Return the variables that give each worker of a sweep its share of the devices."""
        return [{} for _ in range(workers)]

    def host_group(self) -> HostGroup | None:
        """Return the hosts that it trains with through JAX, if there are several."""
        return None

    def join(self, group: HostGroup) -> None:
        """Start JAX's distributed runtime with that group. It is called before `connect`."""

    def role(self) -> Role:
        """Return this process's part in a job of several processes.

        Only a chief, or a process that is alone, writes to `out`. A worker takes the train steps
        together with the chief. A server only runs `serve`.
        """
        return "alone"

    def serve(self) -> None:
        """Lend this machine to the chief until the chief ends. TensorFlow is loaded by now."""
