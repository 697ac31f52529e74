"""Lays a Keras model out as a flat list of steps, and finds its blocks from the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from tpuexp.typing import Tensor

_JOINS = ("Add", "Concatenate")
_ACTIVATIONS = ("Activation", "ReLU", "LeakyReLU", "ELU")
_SPATIAL = ("DepthwiseConv2D", "SeparableConv2D", "Conv2D")


@dataclass(frozen=True, eq=False)
class Step:
    operation: Any
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def kind(self) -> str:
        return type(self.operation).__name__

    @property
    def weights(self) -> list[Any]:
        return list(getattr(self.operation, "weights", []))


def nodes_of(model: Any) -> list[Any]:
    """A functional model's calls, each after those that it depends on."""
    by_depth = model._nodes_by_depth  # Keras has no public view of a graph's edges
    ordered = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in ordered if not node.is_input]


def replay(
    model: Any,
    inputs: Any,
    steps: list[Step],
    swap: Callable[[Any, list[Tensor]], Any] = lambda node, given: node.operation,
) -> Any:
    """Call each of a model's layers anew on `inputs`, opening nested models, and record it.

    `swap` may give another layer for a call, whose new inputs it sees.
    """
    graph = getattr(model, "_functional", None) or model
    tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=True))
    for node in nodes_of(graph):
        args, kwargs = node.arguments.fill_in(tensors)
        if is_graph(node.operation):
            result = replay(node.operation, args[0], steps, swap)
        else:
            used = [tensors[id(tensor)] for tensor in node.input_tensors]
            operation = swap(node, used)
            result = operation(*args, **kwargs)
            steps.append(Step(operation, used, keras.tree.flatten(result)))
        tensors.update(zip(map(id, node.outputs), keras.tree.flatten(result), strict=True))
    outputs = [tensors[id(tensor)] for tensor in graph.outputs]
    return outputs[0] if len(outputs) == 1 else outputs


def steps_of(model: Any) -> list[Step]:
    """Each call that a model's outputs need, with nested models opened.

    The order follows from the graph alone: neither names nor later layers change it.
    """
    steps: list[Step] = []
    outputs = replay(model, [keras.Input(x.shape[1:], dtype=x.dtype) for x in model.inputs], steps)
    makers = {id(tensor): step for step in steps for tensor in step.outputs}
    ordered: dict[Step, None] = {}
    pending = keras.tree.flatten(outputs)[::-1]
    while pending:
        step = makers.get(id(pending[-1]))
        inputs = step.inputs if step else []
        missing = [t for t in inputs if id(t) in makers and makers[id(t)] not in ordered]
        if missing:
            pending += missing[::-1]
            continue
        pending.pop()
        if step:
            ordered[step] = None
    return list(ordered)


def weights_in_order(model: Any) -> list[Any]:
    """They pair up between two builds of a network, with or without test-time flips."""
    return list({id(w): w for step in steps_of(model) for w in step.weights}.values())


def joined(inputs: Any, outputs: Any, name: str | None = None) -> Any:
    """A model of these tensors. Keras numbers its names afresh, so loaded ones may clash."""
    pending, seen, owners = keras.tree.flatten(outputs), set(), dict[str, Any]()
    while pending:
        operation, index, _ = pending.pop()._keras_history
        if (id(operation), index) not in seen:
            seen.add((id(operation), index))
            while owners.setdefault(operation.name, operation) is not operation:
                operation.name += "_"
            pending += operation._inbound_nodes[index].input_tensors
    # If any input is the end of a frozen part, Keras copies the graph, and makes the true inputs
    # belong to the copy. The model that they came from could then not be saved.
    histories = [(tensor, tensor._keras_history) for tensor in keras.tree.flatten(inputs)]
    model = keras.Model(inputs, outputs, name=name)
    for tensor, history in histories:
        tensor._keras_history = history
    return model


def is_graph(operation: Any) -> bool:
    return hasattr(getattr(operation, "_functional", None) or operation, "_nodes_by_depth")


def block_starts(steps: list[Step]) -> list[int]:
    """The index at which each block begins. The stem joins the first block, the top the last.

    A block ends where the whole network narrows to one tensor: after a residual join and its
    activation, after a linear bottleneck, or after a layer that holds attention. A network with
    none of these splits at each spatial convolution.
    """
    narrow = _narrow_points(steps)
    ends = []
    for index in narrow:
        step, following = steps[index], steps[index + 1 : index + 2]
        is_activated = any(s.kind in _ACTIVATIONS for s in following) and index + 1 in narrow
        if step.kind in _JOINS and len(step.inputs) > 1:
            ends.append(index + is_activated)
        elif _holds_attention(step) or (
            step.kind == "BatchNormalization" and _feeds_a_convolution(step, steps)
        ):
            ends.append(index)
    if ends:
        return [0, *(end + 1 for end in ends[:-1])]
    spatial = [
        index
        for index, step in enumerate(steps)
        if step.kind in _SPATIAL and max(step.operation.kernel_size) > 1 and index - 1 in narrow
    ]
    stem = next((index for index, step in enumerate(steps) if step.kind in _SPATIAL), 0)
    return [0, *[index for index in spatial if index > stem][1:]]


def _narrow_points(steps: list[Step]) -> list[int]:
    """The steps, in order, whose one output is all that later steps use."""
    last_use = {id(tensor): index for index, step in enumerate(steps) for tensor in step.inputs}
    needed_until = last_use[id(steps[0].inputs[0])]
    narrow = []
    for index, step in enumerate(steps):
        if needed_until <= index and len(step.outputs) == 1:
            narrow.append(index)
        needed_until = max([needed_until, *(last_use.get(id(t), 0) for t in step.outputs)])
    return narrow


def _holds_attention(step: Step) -> bool:
    is_layer = isinstance(step.operation, keras.Layer)
    inner = step.operation._flatten_layers(include_self=False) if is_layer else ()
    return any("Attention" in type(layer).__name__ for layer in inner)


def _feeds_a_convolution(step: Step, steps: list[Step]) -> bool:
    users = [user for user in steps if any(tensor is step.outputs[0] for tensor in user.inputs)]
    return any(user.kind in (*_SPATIAL, "ZeroPadding2D") for user in users)
