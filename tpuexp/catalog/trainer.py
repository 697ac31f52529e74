"""The contract of a trainer: on which hardware an experiment runs."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge

from tpuexp.catalog.entry import Entry


@dataclass(frozen=True)
class Hardware:
    kind: Literal["cpu", "gpu", "tpu"]
    description: str
    strategy: Any
    """A `tf.distribute.Strategy`."""
    xla: bool = False
    """Whether to compile with XLA, unless `trainer.xla` says."""


@dataclass(kw_only=True)
class Trainer(Entry):
    kind = "trainer"

    xla: bool | Literal["auto"] = "auto"
    checkpoint_seconds: Annotated[float, Ge(0)] = 30.0

    @abstractmethod
    def connect(self) -> Hardware:
        """Open the devices. TensorFlow is loaded by now."""

    def check(self) -> None:
        """Refuse, without TensorFlow, if the hardware is plainly missing."""

    def environment(self) -> Mapping[str, str]:
        """Variables to set before TensorFlow loads."""
        return {}

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        """The variables that give each worker of a sweep its share of the devices."""
        return [{} for _ in range(workers)]
