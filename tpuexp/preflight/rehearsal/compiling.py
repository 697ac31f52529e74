"""Checks a TPU computation as far as that is possible without the TPU's compiler."""

from collections.abc import Callable, Iterator
from functools import cache

import tensorflow as tf
from tensorflow.core.framework.kernel_def_pb2 import KernelDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import kernels
from tensorflow.python.ops import handle_data_util

from tpuexp.preflight.rehearsal.replay import (
    COLLECTIVES,
    MARKERS,
    Computation,
    called_functions,
    replay,
)
from tpuexp.preflight.uncompilable import BACKBONE, EVAL, TRAIN
from tpuexp.training.runtime import hold_stderr

TPU_KERNELS, CPU_KERNELS = "XLA_TPU_JIT", "XLA_CPU_JIT"


class Rejected(Exception):
    """An op that a TPU cannot run. The message names the node as TensorFlow's errors do."""

    def __init__(self, node: NodeDef, reason: str) -> None:
        super().__init__(f"{reason}\n{{{{node {node.name}}}}}")


@cache
def can_lower() -> bool:
    """Return whether XLA for the CPU is available, which the tensorflow-tpu build lacks."""
    try:
        _lower(lambda value: -value, [tf.TensorSpec([1])])
    except (tf.errors.OpError, ValueError):
        return False
    return True


@cache
def kernel_list() -> str:
    """Return the device whose kernels ops are checked against: the TPU, if the build has it."""
    can_lower()  # XLA registers its kernels when it is first asked for something
    found = kernels.get_registered_kernels_for_op("Neg").kernel
    return TPU_KERNELS if any(k.device_type == TPU_KERNELS for k in found) else CPU_KERNELS


def nodes_on_the_chip(computation: Computation) -> Iterator[NodeDef]:
    """Yield the nodes that run on the TPU, with those of every function that they call."""
    graph = computation.graph.as_graph_def()
    unseen = {function.signature.name: function for function in graph.library.function}
    pending = [node for node in reversed(graph.node) if "_tpu_replicate" in node.attr]
    while pending:
        node = pending.pop()
        yield node
        for name in called_functions(node):
            if function := unseen.pop(name, None):
                pending += reversed(function.node_def)


def name_of(computation: Computation) -> str:
    """Tell which step this is from the structure of its results."""
    first_core = computation.structured_outputs[0]
    if not isinstance(first_core, dict):
        return TRAIN
    return EVAL if isinstance(first_core.get("scores"), dict) else BACKBONE


def check_ops(computation: Computation) -> None:
    exempt = MARKERS if kernel_list() == TPU_KERNELS else MARKERS | COLLECTIVES
    for node in nodes_on_the_chip(computation):
        if "_XlaMustCompile" in node.attr and not node.attr["_XlaMustCompile"].b:
            raise Rejected(node, "A TPU cannot call a tf.function that has jit_compile=False.")
        if node.op in exempt:
            continue
        unsupported = [_unsupported_dtype(node, kernel) for kernel in _kernels_of(node.op)]
        if not unsupported:
            raise Rejected(node, f"XLA has no {node.op} op.")
        if all(unsupported):
            raise Rejected(node, f"XLA has no {node.op} op for {unsupported[0]}.")
    for result in computation.outputs:
        if not result.shape.is_fully_defined():
            raise Rejected(result.op, f"A result has no static shape: {result.shape}.")


def lower(computation: Computation) -> None:
    """Lower one core's share to XLA on the CPU, which also finds shapes that depend on values."""
    captured = computation.graph.internal_captures
    variables = {n: _variable_for(t) for n, t in enumerate(captured) if t.dtype == tf.resource}

    def on_one_core(*values: tf.Tensor) -> object:
        rest = iter(values)
        inputs = [
            variables[n].handle if n in variables else next(rest) for n in range(len(captured))
        ]
        return replay(computation, [""], inputs)

    others = [tensor for n, tensor in enumerate(captured) if n not in variables]
    _lower(on_one_core, [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in others])


def _lower(function: Callable[..., object], specs: list[tf.TensorSpec]) -> None:
    compiled = tf.function(function, jit_compile=True, autograph=False)
    with hold_stderr():
        compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")


def _variable_for(handle: tf.Tensor) -> tf.Variable:
    (content,) = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.Variable(tf.zeros(tf.TensorShape(content.shape), tf.as_dtype(content.dtype)))


@cache
def _kernels_of(op: str) -> list[KernelDef]:
    registered = kernels.get_registered_kernels_for_op(op).kernel
    return [kernel for kernel in registered if kernel.device_type == kernel_list()]


def _unsupported_dtype(node: NodeDef, kernel: KernelDef) -> str:
    for constraint in kernel.constraint:
        value = node.attr[constraint.name]
        for dtype in filter(None, (value.type, *value.list.type)):
            if dtype not in constraint.allowed_values.list.type:
                return str(tf.as_dtype(dtype).name)
    return ""
