"""The libraries that take seconds to load, each imported when one of its members is first used.

Every command imports the registry, and most never build a network. A module that names these in
annotations needs `from __future__ import annotations`, or defining its functions would load them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["keras", "layers", "ops", "pa", "pc", "tf"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, member: str) -> object:
        return getattr(import_module(self._name), member)


if TYPE_CHECKING:
    import keras
    import pyarrow as pa
    import pyarrow.compute as pc
    import tensorflow as tf
    from keras import layers, ops
else:
    keras, layers, ops = map(_LazyModule, ["keras", "keras.layers", "keras.ops"])
    pa, pc = _LazyModule("pyarrow"), _LazyModule("pyarrow.compute")
    tf = _LazyModule("tensorflow")
