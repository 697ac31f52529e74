"""The LiteRT format: built-in ops only, and one example at a time."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError, some
from tpuexp.deploy.exports import int8
from tpuexp.deploy.exports.graph import (
    ExportRuntime,
    import_extra,
    network_function,
    weights_module,
)
from tpuexp.deploy.exports.metadata import ExportMetadata
from tpuexp.deploy.runtimes import Arrays, RunRuntime

RUNTIME = "ai_edge_litert.interpreter"
_Samples = Callable[[], Iterator[Arrays]]


def write(source: RunRuntime, metadata: ExportMetadata, path: Path, samples: _Samples) -> None:
    """`samples` yields batches of parsed training examples, to calibrate int8 quantization."""
    import_extra(RUNTIME)
    if metadata.quantize:
        _check_quantizable(source, metadata)

    def one_by_one() -> Iterator[Arrays]:
        for batch in samples():
            yield from _rows({metadata.inputs[n]["tensor"]: v for n, v in batch.items()})

    def convert(batch: int | None) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            function = network_function(source, metadata, batch)
            tf.saved_model.save(weights_module(source), folder, function)
            converter = _converter(folder, metadata.quantize, one_by_one)
            if metadata.quantize != "int8":
                return bytes(converter.convert())
            pictures = (name for name, f in source.features.inputs.items() if f.is_picture)
            return int8.quantize(converter, {metadata.inputs[name]["tensor"] for name in pictures})

    # In a batch of one, Keras adds a mask as if it were a bias, which the converter rejects.
    # But a recurrent layer's loop converts only if its batch is known.
    is_recurrent = any(isinstance(x, keras.layers.RNN) for x in source.full_model._flatten_layers())
    try:
        content = convert(1 if is_recurrent else None)
    except Exception as error:  # the converter's own class is private
        if missing := re.findall(r"'tf\.(\w+)' op is neither", str(error)):
            ops = some(list(dict.fromkeys(missing)))
            raise UserError(f"LiteRT has no built-in op for {ops}.") from error
        raise ValueError(re.sub(r"(?s)^.*?error: (loc\(.*?\): )?", "", str(error))) from error
    path.write_bytes(content)


def _check_quantizable(source: RunRuntime, metadata: ExportMetadata) -> None:
    # Whole numbers among the weights link the nodes of trees, whose thresholds must stay exact.
    if not all(keras.backend.is_float_dtype(weight.dtype) for weight in source.full_model.weights):
        raise UserError(
            "This model holds trees, and rounding their thresholds would change its predictions.",
            "Export it without --quantize, or quantize a run that has only networks.",
        )
    if metadata.quantize == "int8" and _has_loop(source, metadata):  # it would end in a segfault
        raise UserError(
            "LiteRT cannot calibrate a loop, such as a recurrent layer, for int8.",
            "Use --quantize dynamic.",
        )


def _has_loop(source: RunRuntime, metadata: ExportMetadata) -> bool:
    graph = network_function(source, metadata, None).get_concrete_function().graph.as_graph_def()
    nodes = (node for function in graph.library.function for node in function.node_def)
    return any(node.op in ("While", "StatelessWhile") for node in nodes)


def _converter(folder: str, quantize: str | None, samples: _Samples) -> tf.lite.TFLiteConverter:
    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if quantize:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantize == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if quantize == "int8":
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.representative_dataset = samples
    return converter


class LoadedModel(ExportRuntime):
    def __init__(self, path: Path, metadata: ExportMetadata, features: Features) -> None:
        super().__init__(metadata, features)
        interpreter = import_extra(RUNTIME).Interpreter(str(path), num_threads=_cores())
        interpreter.allocate_tensors()
        self._runner = interpreter.get_signature_runner()

    def run(self, inputs: Arrays) -> Arrays:
        rows = [self._runner(**row) for row in _rows(self.by_tensor_name(inputs))]
        return self.read_scores({key: np.concatenate([r[key] for r in rows]) for key in rows[0]})


def _rows(batch: Arrays) -> Iterator[Arrays]:
    count = len(next(iter(batch.values())))
    return ({key: values[at : at + 1] for key, values in batch.items()} for at in range(count))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
