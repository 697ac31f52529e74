"""What `mlflow.pyfunc.load_model` loads a tracked model with. Stored models name this module."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tpuexp.scripting.starting import load

if TYPE_CHECKING:
    from tpuexp.scripting.frames import Frame


class _Model:
    def __init__(self, folder: str) -> None:
        self._run = load(folder)

    def predict(self, data: object, params: Mapping[str, bool]) -> "Frame":
        probabilities, long = params["probabilities"], params["long"]
        return self._run.predict(data, probabilities=probabilities, long=long, frame=True)

    def get_raw_model(self) -> object:
        return self._run


def _load_pyfunc(folder: str) -> _Model:
    return _Model(folder)
