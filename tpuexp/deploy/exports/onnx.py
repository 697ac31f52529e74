"""The ONNX format, for batches of any size."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
from tpuexp.deploy.exports.graph import ExportRuntime, import_extra, network_function
from tpuexp.deploy.exports.metadata import ExportMetadata
from tpuexp.deploy.runtimes import Arrays, RunRuntime

if TYPE_CHECKING:
    from onnx import GraphProto

_OPSET = 17
_FATAL = 4  # ONNX Runtime's highest log level


def write(source: RunRuntime, metadata: ExportMetadata, path: Path, samples: object) -> None:
    import_extra("onnxruntime")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # loading the file reports missing ops
    function = network_function(source, metadata, None)
    convert = import_extra("tf2onnx").convert.from_function
    model, _ = convert(function, function.input_signature, opset=_OPSET)
    _fix_one_hot(model.graph)
    path.write_bytes(model.SerializeToString())


def _fix_one_hot(graph: "GraphProto") -> None:
    """Make a negative index give all zeros, as in TensorFlow. ONNX counts it from the end."""
    onnx = import_extra("onnx")
    make, int64 = onnx.helper.make_node, onnx.TensorProto.INT64
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "OneHot":
            index, zero, far, is_negative, fixed = (f"{node.output[0]}/{step}" for step in range(5))
            steps = (
                make("Cast", [node.input[0]], [index], to=int64),
                make("Constant", [], [zero], value_int=0),
                make("Constant", [], [far], value_int=2**31 - 1),
                make("Less", [index, zero], [is_negative]),
                make("Where", [is_negative, far, index], [fixed]),
            )
            node.input[0] = fixed
            for step in reversed(steps):
                graph.node.insert(at, step)


class LoadedModel(ExportRuntime):
    def __init__(self, path: Path, metadata: ExportMetadata, features: Features) -> None:
        super().__init__(metadata, features)
        onnxruntime = import_extra("onnxruntime")
        onnxruntime.set_default_logger_severity(_FATAL)  # errors are raised too
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # its classes share no base
            if missing := re.search(r"No Op registered for (\w+)", str(error)):
                raise UserError(f"ONNX has no op for {missing[1]}.") from error
            raise
        self._input_names = {tensor.name for tensor in self._session.get_inputs()}
        self._output_names = [tensor.name for tensor in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        feeds = {k: v for k, v in self.by_tensor_name(inputs).items() if k in self._input_names}
        outputs = self._session.run(None, feeds)
        return self.read_scores(dict(zip(self._output_names, outputs, strict=True)))
