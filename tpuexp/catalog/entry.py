"""What every registry entry has in common."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar


@dataclass(kw_only=True)
class Entry(ABC):
    """A dataclass whose fields are its config keys, and whose docstring `tpuexp list` shows."""

    kind: ClassVar[str]
    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the same config starts to give another result: caches are keyed on it."""

    def keras_layers(self) -> Sequence[type]:
        """The layer classes of its own that it builds with. Its saved model needs them to load."""
        return ()

    def to_config(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}
