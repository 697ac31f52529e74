"""An ONNX file, for batches of any size."""

import logging
import re
from pathlib import Path
from typing import Any

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
from tpuexp.deploy.exports.graph import ExportRuntime, needed, network_function
from tpuexp.deploy.exports.metadata import Description
from tpuexp.deploy.runtimes import Arrays, RunRuntime

_OPSET = 17
_FATAL = 4


def write(source: RunRuntime, description: Description, path: Path, samples: object) -> None:
    needed("onnxruntime")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # loading it names what is missing
    function = network_function(source, description, None)
    convert = needed("tf2onnx").convert.from_function
    model, _ = convert(function, function.input_signature, opset=_OPSET)
    _mend_one_hot(model.graph)
    path.write_bytes(model.SerializeToString())


def _mend_one_hot(graph: Any) -> None:
    """To TensorFlow a negative position is none, and to ONNX it counts from the end."""
    onnx = needed("onnx")
    make, whole = onnx.helper.make_node, onnx.TensorProto.INT64
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "OneHot":
            own, zero, far, is_none, mended = (f"{node.output[0]}/{step}" for step in range(5))
            steps = (
                make("Cast", [node.input[0]], [own], to=whole),
                make("Constant", [], [zero], value_int=0),
                make("Constant", [], [far], value_int=2**31 - 1),
                make("Less", [own, zero], [is_none]),
                make("Where", [is_none, far, own], [mended]),
            )
            node.input[0] = mended
            for step in reversed(steps):
                graph.node.insert(at, step)


class Loaded(ExportRuntime):
    def __init__(self, path: Path, description: Description, features: Features) -> None:
        super().__init__(description, features)
        onnxruntime = needed("onnxruntime")
        onnxruntime.set_default_logger_severity(_FATAL)  # what goes wrong is raised as well
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # its classes share no base
            if lacking := re.search(r"No Op registered for (\w+)", str(error)):
                raise UserError(f"ONNX has no op for {lacking[1]}.") from error
            raise
        self._given = {tensor.name for tensor in self._session.get_inputs()}
        self._names = [tensor.name for tensor in self._session.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        used = {key: values for key, values in self.by_tensor(inputs).items() if key in self._given}
        return self.scores_in(dict(zip(self._names, self._session.run(None, used), strict=True)))
