"""Walks rows down trees, one level of a whole group of trees at a time."""

from collections.abc import Callable, Mapping
from functools import cache

import keras
import numpy as np
from keras import ops

from tpuexp.typing import Tensor

from ...lazy import tf
from ...trainers.attached import is_installed
from .nodes import MISSING

Tables = Mapping[str, Tensor]
"""The arrays of `Nodes`, by name."""

# Item 8 * byte + i is 1 if the byte lacks bit i.
_IS_UNSET = 1 - np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").astype(np.int32)
_TREES_WORTH_COMPILING = 8192  # times the rows of a batch
_FEWEST_PADDED_ITEMS = 4**8


def take(table: Tensor, positions: Tensor) -> Tensor:
    if keras.backend.backend() == "tensorflow":  # where ops.take spends as long on negative ones
        return tf.gather(table, positions)
    return ops.take(table, positions, axis=0)


def sum_of_leaves(rows: Tensor, tables: Tables) -> Tensor:
    """Return each row's scores. Neither the graph nor the memory grows with the number of trees."""
    groups, scores, trees = tables["roots"].shape
    nodes = {key: tables[key] for key in ("columns", "values", "jumps")}
    # A leaf reads the first of these, which exceeds no value, so that a row stays in its leaf.
    views = [ops.zeros_like(rows[:, :1]) - MISSING, rows, ops.where(rows < MISSING, rows, -rows)]
    if "sets" in tables:
        set_size = tables["sets"].shape[1]
        views.append(ops.clip(rows, 0, 8 * set_size - 1))
        nodes["sets"] = ops.reshape(tables["sets"], (-1,))
        nodes["set_size"] = ops.convert_to_tensor(set_size, "int32")
    cells, walk = ops.concatenate(views, axis=1), _walk
    # Exports and the server leave the batch size open, so they never need XLA.
    is_much_work = (rows.shape[0] or 0) * groups * scores * trees >= _TREES_WORTH_COMPILING
    if is_much_work and rows.shape[0] > 1 and _can_compile():
        nodes, walk = {key: _padded(table) for key, table in nodes.items()}, _compiled_walk()

    def add_group(group: Tensor, total: Tensor) -> Tensor:
        return total + walk(
            cells, nodes, take(tables["roots"], group), take(tables["depths"], group)
        )

    zeros = ops.zeros_like(rows[:, :1]) + ops.zeros((1, scores), "float32")
    return ops.fori_loop(0, groups, add_group, zeros)


def _walk(cells: Tensor, nodes: Tables, roots: Tensor, depth: Tensor) -> Tensor:
    starts = ops.arange(ops.shape(cells)[0], dtype="int32")[:, None] * cells.shape[1]
    flat_cells = ops.reshape(cells, (-1,))

    def descend(level: Tensor, reached: Tensor) -> Tensor:
        columns, values = take(nodes["columns"], reached), take(nodes["values"], reached)
        read = take(flat_cells, starts + columns)
        sides = ops.cast(read > values, "int32")
        if "sets" in nodes:  # the last third of the cells are then read as categories
            is_category = columns > cells.shape[1] // 3 * 2
            mask = ops.cast(is_category, "float32")
            sides = ops.where(is_category, _is_outside(nodes, values * mask, read * mask), sides)
        return reached + take(nodes["jumps"], reached) + sides

    leaves = ops.fori_loop(0, depth, descend, ops.reshape(roots, (1, -1)) + ops.zeros_like(starts))
    return ops.sum(ops.reshape(take(nodes["values"], leaves), (-1, *roots.shape)), axis=2)


def _is_outside(nodes: Tables, sets: Tensor, ids: Tensor) -> Tensor:
    """Return 1 where an id is not in its set. ONNX has no bitwise ops to find that out with."""
    byte = ops.cast(ids * 0.125, "int32")
    bits = take(nodes["sets"], ops.cast(sets, "int32") * nodes["set_size"] + byte)
    return take(_IS_UNSET, 8 * (bits - byte) + ops.cast(ids, "int32"))


@cache
def _can_compile() -> bool:
    """The tensorflow-tpu build has no XLA for the CPU, and a TPU compiles the whole step anyway."""
    return keras.backend.backend() == "tensorflow" and not is_installed("tensorflow-tpu")


@cache
def _compiled_walk() -> Callable[..., Tensor]:
    """XLA joins the ops of a level into one loop, which makes it ten times as fast on a CPU."""
    compiled: Callable[..., Tensor] = tf.function(_walk, jit_compile=True, autograph=False)
    return compiled


def _padded(table: Tensor) -> Tensor:
    """Pad a table to one of a few sizes, so that many models share what XLA has compiled."""
    if len(table.shape) == 0:
        return table
    size = _FEWEST_PADDED_ITEMS
    while size < table.shape[0]:
        size *= 4
    return ops.pad(table, [(0, size - table.shape[0])])
