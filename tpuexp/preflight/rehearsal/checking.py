"""The rehearsal of `check --tpu`: a whole run on a few examples, in a process of its own."""

import os
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from tpuexp.catalog.lookup import find
from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.core.events import Event, Notice, listening
from tpuexp.data import cache
from tpuexp.data.records import framed_records
from tpuexp.data.shards import Prepared, Split, load_prepared
from tpuexp.preflight.offline import run_offline
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

_MAX_CORES = 8  # each runs the same program
_MAX_ROWS = 32  # of a micro-batch on one core
_EXAMPLES = 8


@dataclass(frozen=True)
class RehearsalResult:
    cores: int
    steps: list[str]
    has_tpu_kernels: bool
    """If False, ops were checked against XLA's CPU kernels instead."""
    is_lowered: bool
    notices: list[tuple[str, bool]]
    """Each notice from building the model, and whether it is a warning."""


@dataclass(frozen=True)
class _RehearsalRequest:
    config: JsonObject
    data_key: str
    feature_settings: JsonObject
    replicas: int


def rehearse(experiment: Experiment, prepared: Prepared, replicas: int) -> RehearsalResult:
    settings = dict(prepared.features.network_settings())
    request = _RehearsalRequest(experiment.to_config(), prepared.key, settings, replicas)
    result: RehearsalResult = run_offline(__name__, request, "The rehearsal's process")
    return result


class _Rehearsal:
    def __init__(self, request: _RehearsalRequest, scratch: Path) -> None:
        self._request, self._scratch = request, scratch
        self._cores = min(request.replicas, _MAX_CORES)

    def run(self) -> RehearsalResult:
        runtime.load_tensorflow()
        from tpuexp.preflight.rehearsal import chip, compiling, replay
        from tpuexp.preflight.uncompilable import Uncompilable
        from tpuexp.training.run import RunRequest, train
        from tpuexp.training.session import Session

        computations: list[replay.Computation] = []
        chip.stand_in(self._cores, computations.append)
        experiment, prepared = self._short_experiment(), self._few_examples()
        session = Session(runtime.open_devices(experiment.trainer))
        events: list[Event] = []
        with listening(events.append):
            session.build(experiment, prepared)
        # The weights have loaded, so leave the real cache: the stand-in would fill it with zeros.
        os.environ[cache.VARIABLE] = str(self._scratch / "cache")
        folder = RunFolder(self._scratch / "run")
        state, result = train(
            session, RunRequest(experiment, prepared, "loss", folder, raises=True)
        )
        if state != "complete":
            raise UserError(f"The rehearsal ended as {state}: {result.reason}")

        for computation in computations:
            try:
                compiling.check_ops(computation)
                if compiling.can_lower():
                    compiling.lower(computation)
            except Exception as error:  # what XLA raises depends on the op
                step = compiling.name_of(computation)
                raise Uncompilable.of(step, error, session.layers()) from error
        steps = list(dict.fromkeys(map(compiling.name_of, computations)))
        has_tpu_kernels = compiling.kernel_list() == compiling.TPU_KERNELS
        notices = [(event.text, event.warning) for event in events if isinstance(event, Notice)]
        return RehearsalResult(self._cores, steps, has_tpu_kernels, compiling.can_lower(), notices)

    def _short_experiment(self) -> Experiment:
        """Return the experiment on `trainer=tpu`, cut to one step for each stage."""
        whole = Experiment.from_config(self._request.config)
        trainer, micro_batches = whole.trainer, whole.trainer.accumulate
        shortened: dict[str, JsonObject] = {}
        for stage in whole.stages:
            rows = stage.hparams.batch_size // self._request.replicas
            rows = min(rows, _MAX_ROWS * micro_batches)
            shortened[stage.name] = {"epochs": 1, "batch_size": rows * self._cores}
        *earlier, last = whole.stages
        given = whole.hparams.stages or {}
        stages = {stage.name: given[stage.name] | shortened[stage.name] for stage in earlier}
        return replace(
            whole,
            hparams=replace(whole.hparams, stages=stages, **shortened[last.name]),
            trainer=find("trainer", "tpu")(
                precision=trainer.precision, accumulate=micro_batches, cache_gb=trainer.cache_gb
            ),
        )

    def _few_examples(self) -> Prepared:
        prepared = load_prepared(self._request.data_key)
        if prepared is None:
            raise UserError("The prepared data has gone from the cache. Run this again.")
        prepared = prepared.with_settings(self._request.feature_settings)
        # A test split takes the same steps as the validation split, and may begin unlabelled.
        names = ("train", "validation")
        splits = {name: self._first_examples(name, prepared.splits[name]) for name in names}
        return replace(prepared, splits=splits)

    def _first_examples(self, name: str, split: Split) -> Split:
        every = (r for file in split.files for r in framed_records(cache.path_or_url(file)))
        records, file = list(islice(every, _EXAMPLES)), self._scratch / f"{name}.tfrecord"
        file.write_bytes(b"".join(records))
        return replace(split, files=(str(file),), examples=len(records))


def main(arguments: tuple[_RehearsalRequest, Path]) -> RehearsalResult:
    try:
        return _Rehearsal(*arguments).run()
    except UserError:
        raise
    except Exception as error:  # a plugin's layer may raise anything
        from tpuexp.preflight.uncompilable import Uncompilable

        raise Uncompilable.in_a_run(error) from error
