"""Runs one study of a sweep: checks that it may start or resume, opens it, and searches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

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
from tpuexp.runs.identity import check_plugins, content_digests, describe_file, identity, plugins_of
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.goals import Goals
from tpuexp.search.hosts.leader import Leader, WorkersOfAllHosts
from tpuexp.search.leaderboard import Leaderboard, Overview
from tpuexp.search.plan import StudyPlan
from tpuexp.search.scheduler import StudyScheduler
from tpuexp.search.space import Choices, space_entries
from tpuexp.search.storage import PostgresStorage, SqliteStorage, Storage, holding, storage_errors
from tpuexp.search.study import Study, read_records
from tpuexp.search.workers.pool import StartWorker, WorkerPool, WorkerProcess

# Budgets, workers and what is done with the best may change; these may not.
_DEFINING = ("metric", "constraints", "sampler", "pruner")


class StudyRun:
    def __init__(self, plan: StudyPlan, root: SweepFolder, data: DataContext, workers: int):
        """`workers` run on this machine. With none, its hardware does not matter."""
        self.plan, self._data = plan, data
        self.folder = root.study(plan.name) if plan.name else root
        experiment = plan.experiment
        self.environments: list[dict[str, str]] = []
        if workers:
            experiment.trainer.check()
            self.environments = experiment.trainer.worker_environments(workers)
        plan.composition.announce()
        self._goals = Goals.of(plan.search, experiment, data.source(experiment))
        if not {"model.variant", "model.weights"} & set(plan.space.keys):
            experiment.model.fetch()
        # Once it has trials of its own, a study holds all that it needs of the earlier one.
        self._earlier = None if self.folder.has_trials else _earlier_study(plan)
        prepared = prepare(experiment, data)
        experiment.check_against(prepared.features)
        self.shards = shards_entry(prepared.key).folder
        self._plugins = plugins_of(experiment, prepared.features)
        self._digests = sweep_contents(plan, prepared.digest)
        check_same_sweep(self.folder, plan, self._digests)

    @contextmanager
    def opened(self) -> Iterator[Leaderboard]:
        plan, folder = self.plan, self.folder
        # Machines find one study by the folder's path, until the folder can tell them its name.
        name = f"tpuexp-{digest_of(str(folder.path))[:12]}" if plan.search.storage else "tpuexp"
        name = folder.manifest["study"] if folder.is_started else name
        with self.storage_errors(), closing(self._storage(name)) as storage:
            with holding(storage, "study"):
                self._check_belong_together(storage, name)
                self._start_folder(name)
                study = Study(storage, name, plan, self._goals)
            yield Leaderboard(plan, self._goals, study, folder)

    def search(self, standings: Leaderboard, leader: Leader | None = None) -> None:
        plan, study = self.plan, standings.study
        task = Task(f"Sweep {plan.name}".strip(), plan.trials, "trials", standings.ended)
        start: StartWorker = (
            partial(WorkersOfAllHosts, leader, plan.name) if leader else WorkerProcess
        )
        supervisor = WorkerPool(
            self.environments, self.folder.worker_logs, plan.search.trial_timeout, start
        )
        with self.storage_errors(), interrupts.deferred() as is_interrupted, task:
            with study.locked():
                standings.publish()
            director = StudyScheduler(standings, partial(prepare, context=self._data), task)
            supervisor.run(director, is_interrupted)
            with study.locked():
                director.conclude(is_interrupted=is_interrupted())
                self.publish_last(standings)
            self.folder.remove_empty_logs()

    def publish_last(self, standings: Leaderboard) -> None:
        """Call it with the study locked."""
        standings.publish()
        if standings.is_over and not standings.has_running_trials:
            atomic.remove(self.folder.shared_stages)
        if self.plan.search.storage:
            standings.study.copy_to(self.folder.study_file)

    def _storage(self, name: str) -> Storage:
        if self.plan.search.storage:
            return PostgresStorage(self.plan.search.storage, name)
        if not self.folder.is_started:
            self._start_folder(name)  # the manifest marks the folder as ours, so it comes first
        return SqliteStorage(self.folder.study_file, self.folder.locks)

    def storage_errors(self) -> AbstractContextManager[None]:
        return storage_errors(self.plan.search.storage or str(self.folder.study_file))

    def _start_folder(self, name: str) -> None:
        check_same_sweep(self.folder, self.plan, self._digests)
        facts = {"contents": self._digests, "plugins": self._plugins}
        self.folder.start(self.plan.to_config(), study=name, **facts)

    def _check_belong_together(self, storage: Storage, name: str) -> None:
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

    def announce(self, standings: Leaderboard) -> None:
        aims = " and ".join(f"{way} {metric}" for metric, way in self._goals.directions.items())
        notify(f"{self.plan.describe()}\nGoal: {aims}, on the validation split")
        if not (self.plan.space.keys or self.plan.name or len(self.plan.seeds) > 1):
            text = "The space's keys are all fixed, so there is one trial. Try search=default."
            notify(text, warning=True)
        if standings.ended:
            notify(f"Resuming {self.folder.path}, where {standings.ended} trials have ended.")
        if self._earlier and self.plan.space.is_discrete:
            notify("A grid has no sampler to learn from search.start_from.", warning=True)
        elif self._earlier:
            with self.storage_errors():
                inherited = standings.study.inherit(read_records(self._earlier))
            notify(f"Starting from {inherited} trials of {self.plan.search.start_from}")


@contextmanager
def opened_studies(runs: Sequence[StudyRun], root: SweepFolder) -> Iterator[list[Leaderboard]]:
    overview = Overview(root, [run.plan for run in runs]) if len(runs) > 1 else None
    with ExitStack() as stack:
        studies = [stack.enter_context(run.opened()) for run in runs]
        if overview:
            for standings in studies:
                standings.after_publishing = partial(overview.publish, studies)
        yield studies


def _earlier_study(plan: StudyPlan) -> Path | None:
    if plan.search.start_from is None:
        return None
    earlier = SweepFolder(readable_folder(plan.search.start_from))
    for folder in (earlier.study(plan.name), earlier):
        if folder.study_file.is_file():
            return folder.study_file
    raise ConfigError(f"search.start_from: {earlier.path} is not a sweep folder with a study.db.")


def sweep_contents(plan: StudyPlan, data_digest: str) -> dict[str, str]:
    """Digests of the data, and of each file that the model reads in any trial."""
    digests = content_digests(plan.experiment, data_digest)
    hints = plan.experiment.key_hints()
    for parameter in plan.space.parameters:
        if location_of(hints.get(parameter.key)) and isinstance(parameter.domain, Choices):
            for value in filter(None, parameter.domain.values):
                if Path(value).is_file():
                    digests[f"{parameter.key}={value}"] = describe_file(Path(value))
    return digests


def check_same_sweep(folder: SweepFolder, plan: StudyPlan, digests: Mapping[str, str]) -> None:
    if folder.has_config:
        manifest = folder.manifest
        check_plugins(manifest["plugins"], folder.path)
        stored = _identity(folder.read_config(), manifest["contents"])
        folder.refuse_differences(stored, _identity(plan.to_config(), digests))


def _identity(config: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    # Validated again, so that a key added since it was stored counts at its default.
    search = validate(Search, config["search"], "search")
    return {
        **identity(Experiment.from_config(config), digests),
        **space_entries(search.space),
        **{f"search.{key}": asdict(search)[key] for key in _DEFINING},
        "search.storage": "a database" if search.storage else "study.db",
    }
