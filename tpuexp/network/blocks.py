"""Walks the graph of a Keras model: lists its layer calls, and finds its blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import keras

from tpuexp.typing import Tensor

if TYPE_CHECKING:
    from keras.src.ops.node import Node

_MERGES = ("Add", "Concatenate")
_ACTIVATIONS = ("Activation", "ReLU", "LeakyReLU", "ELU")
_CONVOLUTIONS = ("DepthwiseConv2D", "SeparableConv2D", "Conv2D")


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a layer, or of an operation of `keras.ops`, on symbolic tensors."""

    operation: keras.Operation
    inputs: list[Tensor]
    outputs: list[Tensor]
    arguments: Sequence[object] = ()
    """Its positional arguments, which include any constants."""

    @property
    def kind(self) -> str:
        return type(self.operation).__name__

    @property
    def weights(self) -> list[keras.Variable]:
        return list(getattr(self.operation, "weights", []))


def sorted_nodes(model: keras.Model) -> list[Node]:
    """Return a functional model's nodes in topological order, without its inputs."""
    by_depth = model._nodes_by_depth  # Keras has no public view of a graph's edges.
    ordered = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in ordered if not node.is_input]


def replay(
    model: keras.Model,
    inputs: Tensor | list[Tensor],
    calls: list[LayerCall],
    swap: Callable[[Node, list[Tensor]], keras.Operation] = lambda node, inputs: node.operation,
) -> Tensor:
    """Call a model's layers again on `inputs`, inlining nested models, and append to `calls`.

    `swap` gets each node with its new inputs, and may return another layer to call in its place.
    """
    graph = _functional(model)
    tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=True))
    for node in sorted_nodes(graph):
        args, kwargs = node.arguments.fill_in(tensors)
        if hasattr(_functional(node.operation), "_nodes_by_depth"):
            result = replay(node.operation, args[0], calls, swap)
        else:
            used = [tensors[id(tensor)] for tensor in node.input_tensors]
            operation = swap(node, used)
            result = operation(*args, **kwargs)
            calls.append(LayerCall(operation, used, keras.tree.flatten(result), args))
        tensors.update(zip(map(id, node.outputs), keras.tree.flatten(result), strict=True))
    outputs = [tensors[id(tensor)] for tensor in graph.outputs]
    return outputs[0] if len(outputs) == 1 else outputs


def _functional(operation: keras.Operation) -> keras.Operation:
    """A Sequential model keeps its graph in an inner functional model."""
    return getattr(operation, "_functional", None) or operation


def layer_calls(model: keras.Model, inputs: list[Tensor] | None = None) -> list[LayerCall]:
    """Return each call that a model's outputs need, with nested models inlined.

    The order follows from the graph alone: neither names nor later layers change it.
    """
    calls: list[LayerCall] = []
    starts = inputs or [keras.Input(x.shape[1:], dtype=x.dtype) for x in model.inputs]
    outputs = replay(model, starts, calls)
    producers = {id(tensor): call for call in calls for tensor in call.outputs}
    ordered: dict[LayerCall, None] = {}
    pending = keras.tree.flatten(outputs)[::-1]
    while pending:  # Depth first, without recursion: a backbone is deeper than Python's stack.
        call = producers.get(id(pending[-1]))
        inputs = call.inputs if call else []
        missing = [t for t in inputs if id(t) in producers and producers[id(t)] not in ordered]
        if missing:
            pending += missing[::-1]
            continue
        pending.pop()
        if call:
            ordered[call] = None
    return list(ordered)


def weights_in_order(model: keras.Model) -> list[keras.Variable]:
    """Return the weights in an order that two builds share, with or without test-time flips."""
    return list({id(w): w for call in layer_calls(model) for w in call.weights}.values())


def make_model(inputs: Tensor, outputs: Tensor, name: str | None = None) -> keras.Model:
    """Return `keras.Model(inputs, outputs)`, after renaming the layers whose names clash.

    Each process numbers its layers from zero, so a loaded layer may have a new layer's name.
    """
    pending, seen, owners = keras.tree.flatten(outputs), set(), dict[str, keras.Operation]()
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


def block_starts(calls: list[LayerCall]) -> list[int]:
    """Return the index of each block's first call. The stem and the top join their neighbours.

    A block ends where the whole network narrows to one tensor: after a residual merge and its
    activation, after a linear bottleneck, or after a layer that holds attention. A network with
    none of these splits at each spatial convolution.
    """
    cut_points = _cut_points(calls)
    ends = []
    for index in cut_points:
        call = calls[index]
        if call.kind in _MERGES and len(call.inputs) > 1:
            is_activated = index + 1 in cut_points and calls[index + 1].kind in _ACTIVATIONS
            ends.append(index + 1 if is_activated else index)
        elif holds_attention(call) or _is_linear_bottleneck(call, calls):
            ends.append(index)
    if ends:
        return [0, *(end + 1 for end in ends[:-1])]
    convolutions = [index for index, call in enumerate(calls) if call.kind in _CONVOLUTIONS]
    after_stem = [
        index
        for index in convolutions[1:]
        if max(calls[index].operation.kernel_size) > 1 and index - 1 in cut_points
    ]
    return [0, *after_stem[1:]]


def _cut_points(calls: list[LayerCall]) -> list[int]:
    """Return the indices of the calls whose one output is all that later calls use."""
    last_use = {id(tensor): index for index, call in enumerate(calls) for tensor in call.inputs}
    needed_until = last_use[id(calls[0].inputs[0])]
    points = []
    for index, call in enumerate(calls):
        if needed_until <= index and len(call.outputs) == 1:
            points.append(index)
        needed_until = max([needed_until, *(last_use.get(id(t), 0) for t in call.outputs)])
    return points


def holds_attention(call: LayerCall) -> bool:
    if not isinstance(call.operation, keras.Layer):
        return False
    inner = call.operation._flatten_layers(include_self=False)
    return any("Attention" in type(layer).__name__ for layer in inner)


def _is_linear_bottleneck(call: LayerCall, calls: list[LayerCall]) -> bool:
    """Whether it is a batch normalization that feeds a convolution with no activation between."""
    if call.kind != "BatchNormalization":
        return False
    users = [user for user in calls if any(tensor is call.outputs[0] for tensor in user.inputs)]
    return any(user.kind in (*_CONVOLUTIONS, "ZeroPadding2D") for user in users)
