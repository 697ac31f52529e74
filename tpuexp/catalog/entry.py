"""The base class of everything that can be registered."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

from tpuexp.core.errors import UserError
from tpuexp.typing import JsonObject


@dataclass(kw_only=True)
class Entry(ABC):
    """A dataclass whose fields are its config keys, and whose docstring `tpuexp list` shows."""

    kind: ClassVar[str]
    """What sort of entry it is, such as "model". The class that it extends sets this."""
    name: ClassVar[str]
    """The name under which it is registered."""
    version: ClassVar[int] = 1
    """Raise it when the same config starts to give another result: caches are keyed on it."""

    def keras_layers(self) -> Sequence[type]:
        """Return the custom layer classes that it builds with, so that a saved model can load."""
        return ()

    def to_config(self) -> JsonObject:
        """Return its name and its fields, as a run saves them."""
        return {"name": self.name, **asdict(self)}

    @classmethod
    def _listed_kinds(cls) -> list[str]:
        """Return the kinds under which `register` lists it."""
        return [cls.kind]

    @classmethod
    def _missing_members(cls) -> list[str]:
        return sorted(cls.__abstractmethods__)

    @classmethod
    def _set_name(cls, name: str) -> None:
        if missing := cls._missing_members():
            raise UserError(f"The {cls.kind} {name} must define {', '.join(missing)}.")
        cls.name = name
