"""Quantizes a LiteRT model to int8, apart from the steps that 256 levels cannot serve.

A tensor in int8 has one range. That suits a hidden layer, but not a table's raw numbers, whose
outliers are thousands of times their usual steps, nor the probability of a rare class. So the
steps that encode the inputs and decode the scores stay in float. They have next to no weights.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.lite.python import convert
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

_PRODUCTS = {"FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
# These lose little on the way to a product. The parts of a formula, such as an exp, may lose all.
_SIMPLE_STEPS = {
    *("ADD", "SUB", "MUL", "RELU", "RELU6", "MEAN", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("GATHER", "EMBEDDING_LOOKUP", "CONCATENATION"),
    *("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "PAD"),
}


@dataclass(frozen=True)
class _Op:
    kind: str
    inputs: list[int]
    outputs: list[int]


def quantize(converter: tf.lite.TFLiteConverter, pictures: Collection[str]) -> bytes:
    """Convert a model. All that is computed from the inputs named in `pictures` is in int8."""
    # These are the steps of tf.lite.experimental.QuantizationDebugger, without its extra models.
    converter._experimental_calibrate_only = True
    calibrated = converter.convert()
    model = flatbuffer_utils.convert_bytearray_to_object(calibrated)
    tensors = model.subgraphs[0].tensors
    names = [tensors[op.outputs[0]].name.decode() for op in _float_ops(model, pictures)]
    quantized = convert.mlir_quantize(calibrated, denylisted_nodes=names)
    return bytes(convert.deduplicate_readonly_buffers(quantized))


def _float_ops(model: schema.ModelT, pictures: Collection[str]) -> Iterator[_Op]:
    """Yield all but the products, and the simple steps to them from products and embeddings."""
    graph = model.subgraphs[0]
    ops = [
        _Op(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex), [*op.inputs], [*op.outputs])
        for op in graph.operators
    ]
    floats = {at for at, t in enumerate(graph.tensors) if t.type == schema.TensorType.FLOAT32}
    before_products: set[int] = set()
    for op in reversed(ops):
        if op.kind in _PRODUCTS or before_products.intersection(op.outputs):
            before_products |= floats.intersection(op.inputs)
    inputs = model.signatureDefs[0].inputs
    from_pictures = {given.tensorIndex for given in inputs if given.name.decode() in pictures}
    in_float = floats.intersection(graph.inputs)
    for op in ops:
        is_simple = op.kind in _SIMPLE_STEPS and before_products.intersection(op.outputs)
        if from_pictures.intersection(op.inputs):
            from_pictures.update(op.outputs)
        elif op.kind not in _PRODUCTS and (not is_simple or in_float.intersection(op.inputs)):
            in_float |= floats.intersection(op.outputs)
            yield op
