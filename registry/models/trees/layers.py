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

from .nodes import MISSING, Nodes

Shape = tuple[int | None, ...]

# Item 8 * byte + i is 1 if the byte lacks bit i.
_IS_UNSET = (
    1 - (np.arange(256, dtype=np.int32)[:, None] >> np.arange(8, dtype=np.int32) & 1).ravel()
)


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
    """Adds up the leaves that each row reaches. A row holds numbers, `MISSING` and category ids.

    It walks one group of trees at a time, so neither its graph nor its memory grows with them.
    """

    @classmethod
    def of(cls, nodes: Nodes) -> Self:
        arrays = {field.name: getattr(nodes, field.name) for field in fields(nodes)}
        return cls.holding({name: array for name, array in arrays.items() if array.size})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self._shape("roots")[1])

    def call(self, rows: Tensor) -> Tensor:
        tables = self._read()
        groups, scores, trees = self._shape("roots")
        # A leaf reads the first of these, which exceeds no value, so that a row stays in its leaf.
        views = [
            ops.zeros_like(rows[:, :1]) - MISSING,
            rows,
            ops.where(rows < MISSING, rows, -rows),
        ]
        if "sets" in tables:
            views.append(ops.clip(rows, 0, 8 * self._shape("sets")[1] - 1))
        cells = ops.concatenate(views, axis=1)
        starts = ops.arange(ops.shape(rows)[0], dtype="int32")[:, None] * cells.shape[1]
        cells, first_category = ops.reshape(cells, (-1,)), 1 + 2 * rows.shape[1]

        def descend(level: Tensor, nodes: Tensor) -> Tensor:
            columns, values = (
                ops.take(tables[key], nodes, axis=0) for key in ("columns", "values")
            )
            read = ops.take(cells, starts + columns, axis=0)
            sides = ops.cast(read > values, "int32")
            if "sets" in tables:
                is_category = ops.cast(columns >= first_category, "float32")
                outside = self._is_outside(tables["sets"], values * is_category, read * is_category)
                sides = ops.where(columns >= first_category, outside, sides)
            return nodes + ops.take(tables["jumps"], nodes, axis=0) + sides

        def add_group(group: Tensor, total: Tensor) -> Tensor:
            roots = ops.reshape(ops.take(tables["roots"], group, axis=0), (1, -1))
            depth = ops.take(tables["depths"], group, axis=0)
            leaves = ops.fori_loop(0, depth, descend, roots + ops.zeros_like(starts))
            values = ops.take(tables["values"], leaves, axis=0)
            return total + ops.sum(ops.reshape(values, (-1, scores, trees)), axis=2)

        zeros = ops.zeros_like(rows[:, :1]) + ops.zeros((1, scores), "float32")
        return ops.fori_loop(0, groups, add_group, zeros)

    def _is_outside(self, sets: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        """Return 1 where an id is not in its row of `sets`. ONNX has no bitwise ops to ask with."""
        byte = ops.cast(ids * 0.125, "int32")
        position = ops.cast(rows, "int32") * self._shape("sets")[1] + byte
        bits = ops.take(ops.reshape(sets, (-1,)), position, axis=0)
        return ops.take(_IS_UNSET, 8 * (bits - byte) + ops.cast(ids, "int32"), axis=0)
