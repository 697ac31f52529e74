"""The Keras layers of boosted trees. They only gather, compare and add, in loops of one shape.

A saved model's weights are keyed by the names of these classes and the order of their weights, so
changing either breaks every saved run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Self

import keras
import numpy as np
from keras import layers, ops

from tpuexp.typing import Array, JsonObject, Tensor

from .nodes import MISSING, Nodes, distinct_rows
from .walking import sum_of_leaves, take

Shape = tuple[int | None, ...]


class _Tables(layers.Layer):  # type: ignore[misc]
    """A layer that holds fitted arrays, and computes in float32 under any dtype policy."""

    def __init__(
        self, tables: Sequence[tuple[str, Sequence[int], str]], name: str | None = None, **_: object
    ) -> None:
        """`tables` has the name, the shape and the dtype of each array."""
        super().__init__(name=name, dtype="float32", trainable=False)
        for key, shape, dtype in tables:
            self.add_weight(tuple(shape), "zeros", dtype, trainable=False, name=key)
        self.built = True

    @classmethod
    def holding(cls, arrays: Mapping[str, Array]) -> Self:
        stored = {name: _in_stored_dtype(array) for name, array in arrays.items()}
        layer = cls([(name, array.shape, array.dtype.name) for name, array in stored.items()])
        layer.set_weights(list(stored.values()))
        return layer

    def get_config(self) -> JsonObject:
        tables = [[weight.name, list(weight.shape), weight.dtype] for weight in self.weights]
        return {"name": self.name, "tables": tables}

    def _shape(self, name: str) -> tuple[int, ...]:
        return next(tuple(weight.shape) for weight in self.weights if weight.name == name)

    def _read(self) -> dict[str, Tensor]:
        return {
            weight.name: ops.cast(weight, "float32" if weight.dtype == "float32" else "int32")
            for weight in self.weights
        }


def _in_stored_dtype(array: Array) -> Array:
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype == np.uint8:
        return array
    # TensorFlow keeps an int32 variable on the host, where a GPU's compiled step cannot read it.
    return array.astype(np.int16 if array.max() < 2**15 else np.int64)


@keras.saving.register_keras_serializable("tpuexp")
class Trees(_Tables):
    """Adds up the leaves that a row reaches. A row holds numbers, `MISSING` and category ids."""

    @classmethod
    def of(cls, nodes: Nodes) -> Self:
        arrays = {field.name: getattr(nodes, field.name) for field in fields(nodes)}
        return cls.holding({name: array for name, array in arrays.items() if array.size})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self._shape("roots")[1])

    def call(self, rows: Tensor) -> Tensor:
        return sum_of_leaves(rows, self._read())


@keras.saving.register_keras_serializable("tpuexp")
class Lookup(_Tables):
    """Looks each column up in a table of its own. A key that is not there gives zeros."""

    @classmethod
    def of(cls, tables: Sequence[tuple[Array, Array]], tolerance: float) -> Self:
        """A table is keys with a row of values for each. `tolerance` is a share of 1 + |key|."""
        keys, values = [], []
        for own_keys, own_values in tables:
            # A first key below all others gives every search somewhere to end.
            order = np.argsort(own_keys)
            keys.append(np.append(-MISSING, own_keys[order]))
            values.append(np.pad(own_values[order], ((1, 0), (0, 0))).astype(np.float32))
        ends = np.cumsum(list(map(len, keys)))
        distinct, rows = distinct_rows(np.concatenate(values))
        return cls.holding(
            {
                "keys": np.concatenate(keys),
                "rows": rows,
                "values": distinct,
                "firsts": np.append(0, ends[:-1]),
                "lasts": ends - 1,
                "strides": 2 ** np.arange(max(map(len, keys)).bit_length())[::-1],
                "tolerance": np.array([tolerance], float),
            }
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self._shape("values")[1])

    def call(self, wanted: Tensor) -> Tensor:
        tables = self._read()
        slack = tables["tolerance"] * (1 + ops.abs(wanted))
        highest = wanted + slack

        def search(step: Tensor, found: Tensor) -> Tensor:
            further = ops.minimum(found + take(tables["strides"], step), tables["lasts"])
            return ops.where(take(tables["keys"], further) <= highest, further, found)

        firsts = tables["firsts"] + ops.zeros_like(wanted, "int32")
        found = ops.fori_loop(0, self._shape("strides")[0], search, firsts)
        found = ops.where(take(tables["keys"], found) >= wanted - slack, found, firsts)
        return take(tables["values"], take(tables["rows"], found))
