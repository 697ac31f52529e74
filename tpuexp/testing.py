"""The contract test for plugin authors."""

import math
import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from unittest import mock

from tpuexp import api
from tpuexp.config.overrides import Overrides
from tpuexp.data.cache import VARIABLE
from tpuexp.data.sources import open_source
from tpuexp.deploy.inference import Member, evaluate, predict
from tpuexp.deploy.run_data import own_split
from tpuexp.runs.run_folder import RunFolder

__all__ = ["check_contract"]

# Not the batch size that `evaluate` uses, so that a score that depends on its batch shows.
_SHORT = ("hparams.epochs=1", "hparams.batch_size=24")


def check_contract(*overrides: str, xla: bool = True) -> None:
    """Assert that the entries which these overrides name keep the promises that tpuexp makes.

    It trains three times for one epoch, so give it small data. Turn `xla` off for an entry that
    is not meant for a TPU.

        def test_my_model():
            check_contract("model=my_model")
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run, reported = _train(folder, "first", overrides)
        with _cache_in(folder / "first cache"):
            _check_source(run)
            _check_saved_model(run, reported, folder / "predictions.csv")
        again, repeated = _train(folder, "again", overrides)
        _require(
            again.manifest["data"]["digest"] == run.manifest["data"]["digest"],
            "The same config must give the same examples, in the same order and splits.",
        )
        _require_close(repeated, reported, "The same config and seed must give the same result")
        if xla:
            _train(folder, "compiled with XLA", (*overrides, "trainer.xla=true"))


def _train(
    folder: Path, name: str, overrides: tuple[str, ...]
) -> tuple[RunFolder, dict[str, float]]:
    with _cache_in(folder / f"{name} cache"):
        ended = api.run(Overrides.parse([*_SHORT, *overrides, f"out={folder / name}"]))
    assert ended, "Only the chief of a job can check the contract."
    out, result = ended
    _require(result.status == "complete", f"The run {name} has {result.status}: {result.reason}")
    return RunFolder(out), result.metrics["validation"]


def _check_source(run: RunFolder) -> None:
    first, second = (open_source(run.experiment().problem) for _ in range(2))
    _require(first.fingerprint == second.fingerprint, "The same data must keep its fingerprint.")


def _check_saved_model(run: RunFolder, reported: dict[str, float], file: Path) -> None:
    split = own_split(run, "validation")
    unknown = reported.keys() - split.features.directions().keys()
    _require(not unknown, f"An output must list in `metrics` what its scorer gives: {unknown}")
    promise = "The saved model must score as reported, whatever the batch size"
    _require_close(evaluate([Member(run, split, keeps_precision=True)]), reported, promise)
    predict([Member(run, split)], file, probabilities=True, verbatim=False)


def _require_close(found: dict[str, float], expected: dict[str, float], promise: str) -> None:
    for metric, value in expected.items():
        is_close = math.isclose(found[metric], value, rel_tol=1e-3, abs_tol=1e-5)
        _require(is_close, f"{promise}, but {metric} is {found[metric]:.5g}, not {value:.5g}.")


def _require(condition: bool, promise: str) -> None:
    if not condition:
        raise AssertionError(promise)


def _cache_in(folder: Path) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {VARIABLE: str(folder)})
