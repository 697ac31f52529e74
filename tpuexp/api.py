"""Joins the parts: one run, a sweep, or a check that trains nothing.

Whatever loads TensorFlow, Optuna or the report is imported late, so that mistakes are shown fast.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp.catalog.feature import Direction
from tpuexp.catalog.lookup import find
from tpuexp.catalog.trainer import HostGroup
from tpuexp.config.composition import Composition, compose, compose_one, compose_run
from tpuexp.config.experiment import Experiment, check_batch_divides, with_capped_batches
from tpuexp.config.hydra_app import config_errors, create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.config.search import Search
from tpuexp.config.sources import PRIMARY
from tpuexp.core.errors import first_line
from tpuexp.core.events import Event, FolderClosing, Notice, listening, notify
from tpuexp.core.interrupts import Interrupted
from tpuexp.data.budget import in_use
from tpuexp.data.prepare import DataContext, prepare
from tpuexp.data.shards import Prepared
from tpuexp.data.sources import resolve_auto
from tpuexp.deploy.placement import trainer_for
from tpuexp.ensembles.inputs import check_replaceable, goal_of, open_candidates
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.runs.channel import serving
from tpuexp.runs.damage import has_lost_model
from tpuexp.runs.earlier import can_train_on, how_to_train_on, refuse_other_epochs
from tpuexp.runs.folder import output_folder
from tpuexp.runs.overwriting import check_out
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.trackers.tracking import Tracking, check_installed
from tpuexp.training import runtime
from tpuexp.training.roles import session_opener, work_for_chief

if TYPE_CHECKING:
    from tpuexp.search.sweep import SweepResult

_Goal = tuple[str, Direction]
_Train = Callable[[Prepared, _Goal, RunFolder, list[str]], RunResult]


def run(overrides: Overrides, config_dirs: Sequence[Path] = ()) -> tuple[Path, RunResult] | None:
    """Train once, or resume the run in `out`. In a job of several tasks, only the chief has one."""
    loader = create_hydra(config_dirs).config_loader
    composition = resolve_auto(compose_run(loader, overrides), trains_here=True)
    experiment = composition.experiment
    experiment.trainer.check()
    if composition.search != Search():
        notify("Without -m this trains once, and the search is unused.", warning=True)
    if experiment.trainer.role() in ("worker", "server"):
        work_for_chief(experiment, lambda: _check_inputs(composition)[0])
        return None
    if (group := experiment.trainer.host_group()) and group.host > 0:
        from tpuexp.search.hosts.follower import follow

        composition.announce()
        with in_use():
            follow(group, {"": composition})
        return None
    name = f"{experiment.problem.name}_{experiment.model.name}"
    training = _on_hosts(experiment, group) if group else _in_this_process(experiment)
    with (
        in_use(),
        training as train,
        output_folder(composition.out, name) as out,
        Tracking(out, experiment.trackers) as tracking,
    ):
        try:
            # Whichever process trains must answer `tpuexp watch`.
            with nullcontext() if group else serving(out):
                result = _train(composition, out, train, tracking)
        except Interrupted as interruption:
            interruption.folder = out
            _write_reports(FolderClosing(out))
            raise
        _write_reports(FolderClosing(out))
        return out, result


def sweep(overrides: Overrides, config_dirs: Sequence[Path] = ()) -> "SweepResult | None":
    """Run a sweep through Hydra, or resume the one in `out`. Only the first host has a result."""
    from tpuexp.search.plan import plan_studies

    hydra = create_hydra(config_dirs)
    with config_errors(), listening(_write_reports):
        # Planning also refuses another sweeper, before Hydra would start it.
        plans = plan_studies(hydra.config_loader, overrides, trains_here=True)
        from tpuexp.search.sweep import run_sweep

        result: SweepResult | None = hydra.multirun(
            PRIMARY,
            lambda config: run_sweep(plans),
            overrides.for_hydra(),
            with_log_configuration=False,
        )
    return result


@in_use()
def check(
    overrides: Overrides,
    config_dirs: Sequence[Path] = (),
    *,
    is_sweep: bool,
    tpu: TpuType | None = None,
) -> None:
    """Validate the config and the data, and build the model. A search that is set is checked."""
    from tpuexp.search.goals import Goals
    from tpuexp.search.packing import check_pack
    from tpuexp.search.plan import plan_studies

    loader = create_hydra(config_dirs).config_loader
    composition = compose(loader, overrides)
    if composition.out:
        with output_folder(composition.out, ""):
            pass  # entering it checks that the folder can be written to
    if not (is_sweep or overrides.swept_keys or composition.search != Search()):
        _check(resolve_auto(composition), tpu)
        return
    for plan in plan_studies(loader, overrides, has_accelerator=True if tpu else None):
        check_pack(plan)
        Goals.of(plan.search, plan.experiment, DataContext().source(plan.experiment))
        trainer = find("trainer", "tpu")() if tpu else plan.experiment.trainer
        trainer.worker_environments(plan.local_workers or 1)
        _check(plan.composition, tpu)
        notify(plan.describe())


@in_use()
def write_shards(overrides: Overrides, config_dirs: Sequence[Path] = ()) -> Prepared:
    """Write the shards that this experiment would train on, without TensorFlow."""
    from tpuexp.search.cluster.pool import connected

    composition = resolve_auto(compose_one(create_hydra(config_dirs).config_loader, overrides))
    launcher = composition.launcher
    if launcher and launcher.kind == "ray":
        with connected(launcher) as cluster:
            return prepare(composition.experiment, DataContext(cluster.shard_writer()))
    if launcher:
        notify(f"Only Ray spreads preparing. With {launcher} it is done here.", warning=True)
    return prepare(composition.experiment)


def ensemble(locations: Sequence[str], output: str, metric: str | None) -> tuple[Path, RunResult]:
    """Join trained runs into a new one. An earlier ensemble in `output` is replaced."""
    runs = open_candidates(locations)
    goal = goal_of(list(runs.values()), metric)
    with in_use(), output_folder(output, "") as out:
        check_replaceable(out, runs)
        hardware = runtime.connect(trainer_for(next(iter(runs.values()))))
        from tpuexp.ensembles.building import build_ensemble
        from tpuexp.training.session import Session

        result = build_ensemble(Session(hardware), runs, goal, out, strict=True)
        _write_reports(FolderClosing(out))
        return out, result


def _write_reports(event: Event) -> None:
    if isinstance(event, FolderClosing):
        from tpuexp.report.page.render import write_reports

        try:
            write_reports(event.path)
        except Exception as error:  # the results are saved, so a report can be made later
            cause = f"{type(error).__name__}: {first_line(error)}"
            notify(f"There is no report.html; `tpuexp report` tries again. {cause}", warning=True)


def _check_inputs(composition: Composition) -> tuple[Prepared, _Goal]:
    """Check the metric, the model's files and the data, quickest first, without TensorFlow."""
    experiment, data = composition.experiment, DataContext()
    composition.announce()
    goal = experiment.goal(data.source(experiment))
    experiment.model.fetch()
    prepared = prepare(experiment, data)
    experiment.check_against(prepared.features)
    return prepared, goal


@contextmanager
def _in_this_process(experiment: Experiment) -> Iterator[_Train]:

    def train(prepared: Prepared, goal: _Goal, folder: RunFolder, notices: list[str]) -> RunResult:
        session = open_session(prepared)
        from tpuexp.training import run

        request = run.RunRequest(experiment, prepared, goal[0], folder, earlier_notices=notices)
        return run.train(session, request)[1]

    with session_opener(experiment) as open_session:
        yield train


@contextmanager
def _on_hosts(experiment: Experiment, group: HostGroup) -> Iterator[_Train]:
    from tpuexp.search.hosts.leader import leading, train_on_hosts

    def train(prepared: Prepared, goal: _Goal, folder: RunFolder, notices: list[str]) -> RunResult:
        try:
            return train_on_hosts(leader, experiment, prepared, goal, folder, notices)
        finally:
            folder.record_start()  # a worker has started the folder, and knows no command

    with leading(group) as leader:
        yield train


def _train(composition: Composition, out: Path, train: _Train, tracking: Tracking) -> RunResult:
    experiment, folder = composition.experiment, RunFolder(out)
    notices: list[str] = []  # for the run's log, which does not exist yet

    def keep(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event.text)

    folder.check_is_ours()
    check_out(folder, [experiment])
    with folder.locked():
        with listening(keep):
            prepared, goal = _check_inputs(composition)
        is_same_data = folder.has_config and prepared.is_data_of(folder)
        digest = folder.manifest["data"]["digest"] if is_same_data else prepared.digest
        earlier = folder.read_result()
        can_go_on = can_train_on(experiment, composition.out)
        can_go_on &= earlier is not None and earlier.status == "complete"
        if can_go_on:
            refuse_other_epochs(folder, experiment, digest)
        folder.check_same(experiment, digest)
        tracking.start()
        if earlier and earlier.status == "complete" and has_lost_model(folder):
            earlier = None
        if earlier and earlier.status in ("complete", "diverged"):
            folder.retag(experiment.tags)
            advice = how_to_train_on(folder) if can_go_on else []
            notify("\n".join([f"{out} has ended already, so nothing is trained.", *advice]))
            return earlier
        return train(prepared, goal, folder, notices)


def _check(composition: Composition, tpu: TpuType | None) -> None:
    experiment = composition.experiment
    check_installed(experiment.trackers)
    if tpu:
        from tpuexp.preflight.tpu_check import Preflight

        preflight = Preflight(experiment, tpu)
        preflight.run(_check_inputs(composition)[0].examples)
        return
    experiment.trainer.check()
    prepared, _ = _check_inputs(composition)
    # Connecting to a job would wait for its other tasks.
    trainer = experiment.trainer
    if trainer.host_group():
        if trainer.devices:
            experiment = with_capped_batches(experiment, prepared.examples, trainer.devices)
            check_batch_divides(experiment, trainer.devices)
        trainer = find("trainer", "cpu")()
    elif trainer.role() != "alone":
        trainer = find("trainer", "auto")()
    hardware = runtime.connect(trainer)
    from tpuexp.training.session import Session

    if not (experiment.trainer.host_group() and experiment.trainer.devices):
        experiment = with_capped_batches(experiment, prepared.examples, hardware.replicas)
    Session(hardware).build(experiment, prepared)
