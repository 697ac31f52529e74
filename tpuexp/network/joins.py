"""Lets a network start where it joins many columns, so that it can take a batch's stacks whole.

The saved model keeps an input for each column.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import keras
import numpy as np
from keras import ops

from tpuexp.catalog.feature import Features
from tpuexp.data.stacks import MIN_STACKED, stacks_of, unstacked
from tpuexp.network.blocks import sorted_nodes
from tpuexp.typing import Inputs, Tensor

Join = tuple[str, ...]
"""The names of the inputs that one operation puts side by side."""


def find_joins(model: keras.Model, inputs: Inputs, features: Features) -> dict[Join, Tensor]:
    """Return the output of each operation that joins many columns which nothing else reads."""
    stacks = [set(names) for names in stacks_of(features.inputs).values()]
    if not stacks:
        return {}
    nodes, name_of = sorted_nodes(model), {id(tensor): name for name, tensor in inputs.items()}
    readers = Counter(id(tensor) for node in nodes for tensor in node.input_tensors)
    joins = {}
    for node in nodes:
        keys = list(map(id, node.input_tensors))
        if len(keys) >= MIN_STACKED and all(key in name_of and readers[key] == 1 for key in keys):
            names = tuple(name_of[key] for key in keys)
            if _keeps_order(node.operation, node.outputs[0]) and any(
                stack.issuperset(names) for stack in stacks
            ):
                joins[names] = node.outputs[0]
    return joins


def _keeps_order(operation: keras.Operation, output: Tensor) -> bool:
    """Whether its output is a stack of its inputs, apart from its shape."""
    is_join = type(operation).__name__ in ("Stack", "Concatenate")
    return is_join and operation.axis % len(output.shape) == 1


def in_model_order(
    inputs: Inputs, features: Features, joins: Mapping[Join, Sequence[int]]
) -> list[Tensor]:
    """Return a tensor for each join in its shape, and then one for each other input.

    `inputs` may hold stacks, or each input under its own name.
    """
    stacks = {key: names for key, names in stacks_of(features.inputs).items() if key in inputs}
    joined = [ops.reshape(_stack(n, inputs, stacks), (-1, *shape)) for n, shape in joins.items()]
    taken = {name for names in joins for name in names}
    left = {key: v for key, v in inputs.items() if not taken.issuperset(stacks.get(key, [key]))}
    by_name = unstacked(left, features.inputs, partial(ops.unstack, axis=1))
    return [*joined, *(by_name[name] for name in features.inputs if name not in taken)]


def _stack(names: Join, inputs: Inputs, stacks: Mapping[str, list[str]]) -> Tensor:
    for key, columns in stacks.items():
        if list(names) == columns:
            return inputs[key]
        if names[0] in columns:
            position = {name: number for number, name in enumerate(columns)}
            return ops.take(inputs[key], np.array([position[name] for name in names]), axis=1)
    return ops.stack([inputs[name] for name in names], axis=1)
