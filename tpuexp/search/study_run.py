"""Runs one study of a sweep: checks that it may start or resume, opens it, and searches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import location_of
from tpuexp.config.search import Search
from tpuexp.config.validation import validate
from tpuexp.core import atomic, interrupts
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.cache import digest_of
from tpuexp.data.prepare import DataContext, prepare
from tpuexp.data.shards import shards_entry
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.identity import (
    DATA,
    check_plugins,
    content_digests,
    describe_file,
    file_behind,
    identity,
    plugins_of,
)
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.ensembling import EnsembleScheduler, ensemble_of, why_no_ensemble
from tpuexp.search.goals import Goals
from tpuexp.search.hosts.leader import Leader, MultiHostWorker
from tpuexp.search.leaderboard import Leaderboard, Overview, by_problem
from tpuexp.search.packing import check_pack
from tpuexp.search.plan import StudyPlan
from tpuexp.search.scheduler import TrialScheduler
from tpuexp.search.space import Choices, space_entries
from tpuexp.search.storage import PostgresStorage, SqliteStorage, Storage, storage_errors
from tpuexp.search.study import Study, read_records
from tpuexp.search.workers.early import EarlyWorker
from tpuexp.search.workers.pool import WorkerPool
from tpuexp.search.workers.process import WorkerProcess, with_shared_cores
from tpuexp.typing import JsonObject

# The keys of `search` that a resume may not change. Budgets, workers and reruns may.
_IDENTITY_KEYS = ("metric", "constraints", "sampler", "pruner", "portfolio")


class StudyRun:
    """One study's plan, folder and data. Creating it writes nothing to the folder."""

    def __init__(
        self,
        plan: StudyPlan,
        root: SweepFolder,
        data: DataContext,
        workers: int,
        early: EarlyWorker | None = None,
    ) -> None:
        """Check the study and prepare its data. With no local `workers`, skip the hardware."""
        self.plan, self._root, self._data, self._early = plan, root, data, early
        self.folder = root.study(plan.name) if plan.name else root
        experiment = plan.experiment
        check_pack(plan)
        self.environments: list[dict[str, str]] = []
        if workers:
            experiment.trainer.check()
            self.environments = experiment.trainer.worker_environments(workers)
            if early:
                early.start(experiment, with_shared_cores(self.environments)[0])
        plan.composition.announce(with_model=not plan.portfolio)
        self._goals = Goals.of(plan.search, experiment, data.source(experiment))
        if not {"model.variant", "model.weights"} & set(plan.space.keys):
            experiment.model.fetch()
        # A study that has trials has copied those of search.start_from already.
        self._earlier = None if self.folder.has_trials else _find_earlier_study(plan)
        self._prepared = prepared = prepare(experiment, data)
        experiment.check_against(prepared.features)
        self.shards = shards_entry(prepared.key).folder
        self._plugins = plugins_of(experiment, prepared.features)
        self._digests = _content_digests(plan, prepared.digest)
        self._check_same_sweep()

    @contextmanager
    def opened(self) -> Iterator[Leaderboard]:
        """Open the study in its storage, creating it and its folder if they are new."""
        plan, folder = self.plan, self.folder
        # The name comes from the folder's path at first. Later the manifest keeps it, so that
        # the folder can be moved.
        name = f"tpuexp-{digest_of(str(folder.path))[:12]}" if plan.search.storage else "tpuexp"
        name = folder.manifest["study"] if folder.is_started else name
        with self.storage_errors(), closing(self._storage(name)) as storage:
            with storage.holding("study"):
                self._check_folder_matches_storage(storage, name)
                self._start_folder(name)
                examples = plan.experiment.training_examples(self._prepared.examples)
                study = Study(storage, name, plan, self._goals, examples)
            yield Leaderboard(plan, self._goals, study, folder)

    def search(
        self, leaderboard: Leaderboard, studies: Sequence[Leaderboard], leader: Leader | None = None
    ) -> None:
        """Train trials on this machine until the study ends. `studies` are all of the sweep."""
        plan, study = self.plan, leaderboard.study
        label = f"Sweep {plan.name}".strip()
        task = Task(label, plan.trials, "trials", done=len(leaderboard.ended))
        local = partial(WorkerProcess, early=self._early)
        start_worker = partial(MultiHostWorker, leader, plan.name) if leader else local
        pool = WorkerPool(self.environments, self.folder.worker_logs, start_worker)
        with self.storage_errors(), interrupts.deferred() as is_interrupted:
            with closing(pool):
                with task:
                    with study.locked():
                        leaderboard.publish()
                    data = partial(prepare, context=self._data)
                    scheduler = TrialScheduler(leaderboard, data, task)
                    pool.run(scheduler, is_interrupted, plan.search.trial_timeout)
                    scheduler.publish()
                with study.locked():
                    scheduler.conclude(is_interrupted=is_interrupted())
                    self.publish_final(leaderboard)
                if not (leader or is_interrupted()):  # a worker has TensorFlow loaded already
                    self._make_ensemble(pool, leaderboard, studies, is_interrupted)
            # Most of a portfolio's worth is in its ensemble, so that is made even after a signal.
            was_interrupted = is_interrupted()
            if plan.portfolio if was_interrupted else leader:
                with closing(WorkerPool([{}], self.folder.worker_logs, WorkerProcess)) as own:
                    has_new_signal = (lambda: False) if was_interrupted else is_interrupted
                    self._make_ensemble(
                        own, leaderboard, studies, has_new_signal, on_cpu=bool(leader)
                    )
            self.folder.remove_empty_logs()

    def _make_ensemble(
        self,
        pool: WorkerPool,
        leaderboard: Leaderboard,
        studies: Sequence[Leaderboard],
        is_interrupted: Callable[[], bool],
        *,
        on_cpu: bool = False,
    ) -> None:
        """After the last study of a problem, join the best trials of all its studies."""
        group = next(group for group in by_problem(studies) if leaderboard in group)
        if leaderboard is not group[-1] or not self.plan.ensemble_size:
            return
        if reason := why_no_ensemble(self._prepared):
            notify(f"The sweep has no ensemble: {reason}.")
            return
        out = ensemble_of(studies, leaderboard, self._root)
        # Of several machines, the first makes it, and the others then find it up to date.
        with leaderboard.study.storage.holding("ensemble"):
            for study in group:
                study.refresh()
            pool.run(EnsembleScheduler(group, self._root, out, on_cpu=on_cpu), is_interrupted)
        with leaderboard.study.locked():
            self.publish_final(leaderboard)

    def publish_final(self, leaderboard: Leaderboard) -> None:
        """Write the final files. Call this with the study locked."""
        leaderboard.publish()
        if leaderboard.is_over and not leaderboard.has_running_trials:
            atomic.remove(self.folder.shared_stages)
        if self.plan.search.storage:
            leaderboard.study.copy_to(self.folder.study_file)

    def _storage(self, name: str) -> Storage:
        if self.plan.search.storage:
            return PostgresStorage(self.plan.search.storage, name)
        if not self.folder.is_started:
            self._start_folder(name)  # the manifest marks the folder as ours, so it comes first
        return SqliteStorage(self.folder.study_file, self.folder.locks)

    def storage_errors(self) -> AbstractContextManager[None]:
        return storage_errors(self.plan.search.storage or str(self.folder.study_file))

    def _start_folder(self, name: str) -> None:
        self._check_same_sweep()
        config = self.plan.to_config()
        self.folder.start(config, study=name, contents=self._digests, plugins=self._plugins)

    def _check_same_sweep(self) -> None:
        folder = self.folder
        if not folder.has_config:
            return
        check_plugins(folder.manifest["plugins"], folder.path)
        digests = folder.manifest["contents"]
        if digests[DATA] != self._digests[DATA] and self._is_data_of_trials(digests[DATA]):
            digests[DATA] = self._digests[DATA]
        stored = _identity(folder.read_config(), digests)
        folder.refuse_differences(stored, _identity(self.plan.to_config(), self._digests))

    def _is_data_of_trials(self, digest: str) -> bool:
        """Ask a trial with the sweep's digest, since only a run's manifest has the statistics."""
        for number, seed in self.folder.started_runs():
            run = self.folder.trial(number, seed)
            if run.is_started and run.manifest["contents"][DATA] == digest:
                return self._prepared.is_data_of(run)
        return False

    def _check_folder_matches_storage(self, storage: Storage, name: str) -> None:
        is_stored = name in (study.study_name for study in storage.optuna.get_all_studies())
        if is_stored and not self.folder.is_started:
            raise UserError(
                f"The database has a sweep for {self.folder.path}, but here that folder is empty.",
                "Every machine must see the same folder. For a new sweep, choose another out=.",
            )
        if not is_stored and self.folder.has_trials:
            raise UserError(
                f"{self.folder.path} holds trials that its study does not know.",
                "Restore its study.db or search.storage, or choose another out=.",
                "Its best model is intact, and `tpuexp predict` takes it as it is.",
            )

    def announce(self, leaderboard: Leaderboard) -> None:
        goals = (f"{direction} {metric}" for metric, direction in self._goals.directions.items())
        where = "out of fold" if self._prepared.folds else "on the validation split"
        notify(f"{self.plan.describe()}\nGoal: {' and '.join(goals)}, {where}")
        if self.plan.is_grid and not (
            self.plan.space.keys or self.plan.name or self.plan.seeds[1:]
        ):
            text = "The space's keys are all fixed, so there is one trial. Try search=default."
            notify(text, warning=True)
        if leaderboard.trials:
            ended = len(leaderboard.ended)
            notify(f"Resuming {self.folder.path}, where {ended} trials have ended.")
        if self._earlier and not self.plan.uses_sampler:
            kind = "portfolio" if self.plan.portfolio else "grid"
            notify(f"A {kind} has no sampler to learn from search.start_from.", warning=True)
        elif self._earlier:
            with self.storage_errors():
                inherited = leaderboard.study.inherit(read_records(self._earlier))
            notify(f"Starting from {inherited} trials of {self.plan.search.start_from}")


@contextmanager
def opened_studies(runs: Sequence[StudyRun], root: SweepFolder) -> Iterator[list[Leaderboard]]:
    overview = Overview(root, [run.plan for run in runs]) if len(runs) > 1 else None
    with ExitStack() as stack:
        studies = [stack.enter_context(run.opened()) for run in runs]
        if overview:
            for leaderboard in studies:
                leaderboard.after_publishing = partial(overview.publish, studies)
        yield studies


def _find_earlier_study(plan: StudyPlan) -> Path | None:
    if plan.search.start_from is None:
        return None
    earlier = SweepFolder(readable_folder(plan.search.start_from))
    for folder in (earlier.study(plan.name), earlier):
        if folder.study_file.is_file():
            return folder.study_file
    raise ConfigError(f"search.start_from: {earlier.path} is not a sweep folder with a study.db.")


def _content_digests(plan: StudyPlan, data_digest: str) -> dict[str, str]:
    """Return digests of the data, and of each file that the model reads in any trial."""
    digests = content_digests(plan.experiment, data_digest)
    hints = plan.experiment.key_hints()
    for parameter in plan.space.parameters:
        if location_of(hints.get(parameter.key)) and isinstance(parameter.domain, Choices):
            for value in filter(None, parameter.domain.values):
                if file := file_behind(value):
                    digests[f"{parameter.key}={value}"] = describe_file(file)
    return digests


def _identity(config: JsonObject, digests: Mapping[str, str]) -> JsonObject:
    # Validated again, so that a key added since it was stored counts at its default.
    search = validate(Search, config["search"], "search")
    return {
        **identity(Experiment.from_config(config), digests),
        **space_entries(search.space),
        **{f"search.{key}": asdict(search)[key] for key in _IDENTITY_KEYS},
        "search.storage": "a database" if search.storage else "study.db",
    }
