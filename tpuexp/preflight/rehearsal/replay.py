"""Copies a TPU computation into plain ops, once for each core, so that CPUs can run or lower it.

Only the ops that join the cores are replaced. A tensor of the computation is a list here, with its
copy on each core.
"""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.ops import handle_data_util

Computation: TypeAlias = tf.types.experimental.ConcreteFunction
"""A function that holds the graph which a TPU would be given."""
OnCores = list[tf.Tensor]

# The TPU's bridge rewrites these away, so they have no kernels.
MARKERS = frozenset(
    ("TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput", "TPUCompilationResult")
)
COLLECTIVES = frozenset(("CrossReplicaSum", "AllToAll"))


def replay(
    computation: Computation, devices: Sequence[str], inputs: Sequence[tf.Tensor] = ()
) -> object:
    """Add a copy of the computation to the current graph, and return its results.

    `inputs` stand for the tensors that it has captured. Given one device for many cores, the
    results have the right shapes but meaningless values.
    """
    given = [[tensor] * len(devices) for tensor in inputs or computation.captured_inputs]
    results = _Replay(devices).graph(computation.graph, given)
    return tf.nest.pack_sequence_as(computation.structured_outputs, [own[0] for own in results])


class _Replay:
    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices

    def graph(self, graph: tf.Graph, inputs: Sequence[OnCores]) -> list[OnCores]:
        copies = {tensor.name: own for tensor, own in zip(graph.inputs, inputs, strict=True)}
        given = {tensor.op.name for tensor in graph.inputs}
        for op in graph.get_operations():
            # tf.function orders the copies that have effects, so control inputs can be left out.
            if op.name in given or op.type in ("NoOp", "TPUReplicateMetadata"):
                continue
            outputs = self._op(op, [copies[tensor.name] for tensor in op.inputs])
            for tensor, own in zip(op.outputs, outputs, strict=True):
                copies[tensor.name] = [_copy_shape(tensor, copy) for copy in own]
        return [copies[tensor.name] for tensor in graph.outputs]

    def _op(self, op: tf.Operation, inputs: list[OnCores]) -> list[OnCores]:
        cores = len(self._devices)
        if op.type == "TPUCompilationResult":
            return [[]]
        if op.type == "TPUReplicatedInput":
            return [[inputs[core][0] for core in range(cores)]]
        if op.type == "TPUReplicatedOutput":
            return [[inputs[0][core % cores]] for core in range(len(op.outputs))]
        if op.type == "CrossReplicaSum":
            return [[tf.add_n(inputs[0])] * cores]
        if op.type == "AllToAll":
            return [self._all_to_all(op, inputs[0])]
        if op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            return self.graph(_function(op, "f"), inputs)
        if op.type in ("While", "StatelessWhile") and _has_collective(op):
            return self._loop(op, inputs)
        each = [
            self._copy(op, [own[core % len(own)] for own in inputs], core) for core in range(cores)
        ]
        return list(map(list, zip(*each, strict=True)))

    def _copy(self, op: tf.Operation, inputs: list[tf.Tensor], core: int) -> list[tf.Tensor]:
        graph, attributes = tf.compat.v1.get_default_graph(), op.node_def.attr
        for name in called_functions(op.node_def):
            graph._add_function_recursive(op.graph._get_function(name))
        plain = {name: attributes[name] for name in attributes if not name.startswith("_")}
        with tf.device(self._devices[core]):
            # Keep the name, which identifies the layer in an error.
            return list(
                graph._create_op_internal(op.type, inputs, name=op.name, attrs=plain).outputs
            )

    def _all_to_all(self, op: tf.Operation, values: OnCores) -> OnCores:
        count = op.get_attr("split_count")
        parts = [tf.split(value, count, op.get_attr("split_dimension")) for value in values]
        return [
            tf.concat(
                [parts[sender % len(parts)][receiver] for sender in range(count)],
                op.get_attr("concat_dimension"),
            )
            for receiver in range(len(values))
        ]

    def _loop(self, op: tf.Operation, inputs: list[OnCores]) -> list[OnCores]:
        """Copy a loop once for all cores, since they wait for each other inside it."""

        def condition(*state: OnCores) -> tf.Tensor:
            return self.graph(_function(op, "cond"), state)[0][0]

        def body(*state: OnCores) -> list[OnCores]:
            return self.graph(_function(op, "body"), state)

        shapes = [[tensor.shape] * len(own) for tensor, own in zip(op.outputs, inputs, strict=True)]
        return list(tf.while_loop(condition, body, inputs, shapes, parallel_iterations=1))


def called_functions(node: tf.compat.v1.NodeDef) -> list[str]:
    values = node.attr.values()
    return [f.name for value in values for f in (value.func, *value.list.func) if f.name]


def _function(op: tf.Operation, attribute: str) -> tf.Graph:
    return op.graph._get_function(op.get_attr(attribute).name).graph


def _has_collective(op: tf.Operation) -> bool:
    graphs = (op.graph._get_function(name).graph for name in called_functions(op.node_def))
    inner = (other for graph in graphs for other in graph.get_operations())
    return op.type in COLLECTIVES or any(map(_has_collective, inner))


def _copy_shape(original: tf.Tensor, copy: tf.Tensor) -> tf.Tensor:
    copy.set_shape(original.shape)
    if original.dtype in (tf.resource, tf.variant):
        handle_data_util.copy_handle_data(original, copy)
    return copy
