"""The rehearsal of `check --tpu`: a whole run on a few examples, in a process of its own."""

import os
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tpuexp.catalog.learner import Learner
from tpuexp.catalog.lookup import find
from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.core.events import Event, Notice, listening
from tpuexp.data import cache
from tpuexp.data.prepare import prepare
from tpuexp.data.records import framed_records
from tpuexp.data.shards import Prepared
from tpuexp.preflight.offline import CheckRequest, RehearsalResult
from tpuexp.preflight.pack_room import pack_room
from tpuexp.preflight.rehearsal import chip, compiling, replay
from tpuexp.preflight.uncompilable import Uncompilable
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime
from tpuexp.training.run import RunRequest, train
from tpuexp.training.session import Session
from tpuexp.typing import JsonObject

_MAX_CORES = 8  # each runs the same program
_MAX_ROWS = 32  # of a micro-batch on one core
_EXAMPLES = 8


def check(request: CheckRequest, scratch: Path) -> RehearsalResult:
    try:
        return _rehearse(request, scratch)
    except UserError:
        raise
    except Exception as error:  # a plugin's layer may raise anything
        raise Uncompilable.in_a_run(error) from error


def _rehearse(request: CheckRequest, scratch: Path) -> RehearsalResult:
    cores = min(request.replicas, _MAX_CORES)
    computations: list[replay.Computation] = []
    chip.stand_in(cores, computations.append)
    whole = Experiment.from_config(request.config)
    experiment = _shortened(whole, request.replicas, cores)
    data = prepare(whole)
    prepared = _first_examples(data, scratch)
    session = Session(runtime.open_devices(experiment.trainer))
    events: list[Event] = []
    with listening(events.append):
        session.build(experiment, prepared)
    # The weights have loaded, so leave the real cache: the stand-in would fill it with zeros.
    os.environ[cache.VARIABLE] = str(scratch / "cache")
    run = RunRequest(experiment, prepared, "loss", RunFolder(scratch / "run"), raises=True)
    state, result = train(session, run)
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
    is_network = not isinstance(whole.model, Learner)
    model = session.built_model(experiment, prepared) if is_network else None
    return RehearsalResult(
        cores=cores,
        steps=list(dict.fromkeys(map(compiling.name_of, computations))),
        has_tpu_kernels=compiling.kernel_list() == compiling.TPU_KERNELS,
        is_lowered=compiling.can_lower(),
        notices=[event for event in events if isinstance(event, Notice)],
        pack=pack_room(request, model, data) if model else None,
    )


def _shortened(whole: Experiment, replicas: int, cores: int) -> Experiment:
    """Return the experiment on `trainer=tpu`, cut to one step for each stage."""
    trainer, micro_batches = whole.trainer, whole.trainer.accumulate
    shortened: dict[str, JsonObject] = {}
    for stage in whole.stages:
        rows = min(stage.hparams.examples_per_step // replicas, _MAX_ROWS * micro_batches)
        shortened[stage.name] = {"epochs": 1, "batch_size": rows * cores}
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


def _first_examples(prepared: Prepared, scratch: Path) -> Prepared:
    splits = {}
    # A test split takes the same steps as the validation split, and may begin unlabelled.
    for name in ("train", "validation"):
        split, copy = prepared.splits[name], scratch / f"{name}.tfrecord"
        every = (r for file in split.files for r in framed_records(cache.path_or_url(file)))
        records = list(islice(every, _EXAMPLES))
        copy.write_bytes(b"".join(records))
        splits[name] = replace(split, files=(str(copy),), examples=len(records))
    return replace(prepared, splits=splits)
