"""`tpuexp serve`, with `Model.predict` in place of its traced network."""

import sys
from typing import Any
from unittest.mock import patch

from tpuexp.cli.main import main
from tpuexp.training.runtime import load_tensorflow


def by_predict(runtime: Any, inputs: Any) -> Any:
    return runtime._model.predict([inputs[name] for name in runtime.features.inputs], verbose=0)


load_tensorflow()
with patch("tpuexp.deploy.runtimes.RunRuntime.run", by_predict):
    sys.exit(main(["serve", *sys.argv[1:]]))
