"""A sweep from start to end: its folder, its studies one after another, and their summary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp import atomic, interrupts
from tpuexp.catalog.problem import Source
from tpuexp.config.experiment import Experiment
from tpuexp.data.cache import digest_of
from tpuexp.data.prepare import prepare_problem
from tpuexp.data.shards import Prepared
from tpuexp.errors import ConfigError, UserError, without_passwords
from tpuexp.events import Task, notify
from tpuexp.runs.folder import claimed_out
from tpuexp.runs.identity import contents, plugins_of
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.director import StudyDirector
from tpuexp.search.goals import Goals
from tpuexp.search.plan import StudyPlan
from tpuexp.search.resuming import check_same_sweep
from tpuexp.search.standings import Standings, count_states, leaderboard, summary, table
from tpuexp.search.storage import PostgresStorage, SqliteStorage, Storage, holding, storage_errors
from tpuexp.search.study import Study, read_records
from tpuexp.search.supervisor import Supervisor


@dataclass
class SweepResult:
    folder: SweepFolder
    studies: list[Standings] = field(default_factory=list)
    """Those that were begun."""
    stopped: dict[str, str] = field(default_factory=dict)
    """Why a study ended short of its trials, by its name."""
    interruption: KeyboardInterrupt | None = None

    def by_problem(self) -> list[list[Standings]]:
        """The studies whose scores can be compared."""
        groups: dict[str, list[Standings]] = {}
        for study in self.studies:
            problem = study.plan.experiment.problem.to_config() | {"metric": None}
            groups.setdefault(repr((problem, study.goals.directions)), []).append(study)
        return list(groups.values())


def run_sweep(plans: Sequence[StudyPlan]) -> SweepResult:
    first = plans[0].experiment
    name = f"{first.problem.name}_{first.model.name}_sweep" if len(plans) == 1 else "sweep"
    with claimed_out(plans[0].composition.out, name) as out:
        result = SweepResult(SweepFolder(out))
        result.folder.check_is_ours()
        if result.folder.is_started and (len(plans) > 1) != ("studies" in result.folder.manifest):
            raise UserError(f"{out} holds a sweep over other entries.", "Choose another out=.")
        data = _Data()
        try:
            # Every study is checked before any trains.
            sweeps = [_StudySweep(plan, result.folder, data) for plan in plans]
            if len(plans) > 1:
                result.folder.start({}, studies=[plan.name for plan in plans])
            for sweep in sweeps:
                sweep.run(result)
        except KeyboardInterrupt as interruption:
            result.interruption = interruption
        if len(plans) > 1 and result.studies:
            _publish_overview(result, is_one_problem=len(result.by_problem()) == 1)
        return result


class _Data:
    """Opens and prepares each distinct problem once."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._prepared: dict[str, Prepared] = {}

    def source(self, experiment: Experiment) -> Source:
        key = self._key(experiment)
        if key not in self._sources:
            self._sources[key] = experiment.problem.open()
        return self._sources[key]

    def prepared(self, experiment: Experiment) -> Prepared:
        key = self._key(experiment)
        if key not in self._prepared:
            self._prepared[key] = prepare_problem(experiment.problem, self.source(experiment))
        return self._prepared[key]

    def _key(self, experiment: Experiment) -> str:
        return repr(experiment.problem.to_config() | {"metric": None})


class _StudySweep:
    def __init__(self, plan: StudyPlan, root: SweepFolder, data: _Data) -> None:
        self._plan, self._data = plan, data
        self._folder = root.study(plan.name) if plan.name else root
        experiment = plan.experiment
        experiment.trainer.check()
        self._environments = experiment.trainer.worker_environments(plan.search.workers)
        plan.composition.announce()
        self._goals = Goals.of(plan.search, experiment, data.source(experiment))
        if not {"model.variant", "model.weights"} & set(plan.space.keys):
            experiment.model.fetch()
        self._earlier = _earlier_study(plan)
        self._digests = contents(experiment, data.prepared(experiment).digest)
        check_same_sweep(self._folder, plan, self._digests)

    def run(self, result: SweepResult) -> None:
        plan = self._plan
        place = without_passwords(plan.search.storage or str(self._folder.study_file))
        with storage_errors(place), self._opened_study() as study:
            standings = Standings(plan, self._goals, study, self._folder)
            result.studies.append(standings)
            self._announce(standings)
            if self._earlier and not plan.space.is_discrete:
                inherited = study.inherit(read_records(self._earlier))
                notify(f"Starting from {inherited} trials of {plan.search.start_from}")
            ended = len(standings.trials) - count_states([standings])["interrupted"]
            label = f"Sweep {plan.name}".strip()
            with (
                interrupts.deferred() as is_interrupted,
                Task(label, plan.trials, "trials", ended) as task,
            ):
                director = StudyDirector(
                    plan, self._goals, study, standings, self._data.prepared, task
                )
                self._supervise(director, study, standings, is_interrupted, result)

    def _supervise(
        self,
        director: StudyDirector,
        study: Study,
        standings: Standings,
        is_interrupted: Callable[[], bool],
        result: SweepResult,
    ) -> None:
        plan = self._plan
        supervisor = Supervisor(
            self._environments, self._folder.worker_logs, plan.search.trial_timeout
        )
        with study.locked():
            standings.publish()
        try:
            supervisor.run(director, is_interrupted)
        except UserError:
            if not plan.search.storage:
                self._folder.discard_if_untrained()
            raise
        with study.locked():
            standings.refresh()
            is_short = plan.trials is None or len(standings.trials) < plan.trials
            result.stopped[plan.name] = stopped = director.reason_to_stop() if is_short else ""
            if is_interrupted() or plan.search.rerun_best:
                study.keep_time(director.seconds)
            standings.publish(is_over=not is_interrupted(), stopped=stopped)
            if plan.search.storage:
                study.copy_to(self._folder.study_file)
        self._folder.tidy()

    @contextmanager
    def _opened_study(self) -> Iterator[Study]:
        plan, folder = self._plan, self._folder
        folder.path.mkdir(parents=True, exist_ok=True)
        # Machines find one study by the folder's path, until the folder can tell them its name.
        name = f"tpuexp-{digest_of(str(folder.path))[:12]}" if plan.search.storage else "tpuexp"
        name = folder.manifest["study"] if folder.is_started else name
        with ExitStack() as stack:
            storage: Storage
            if plan.search.storage:
                storage = PostgresStorage(plan.search.storage, name)
            else:
                self._start_folder(name)
                storage = SqliteStorage(folder.study_file, folder.locks)
            stack.enter_context(closing(storage))
            with holding(storage, "study"):
                if plan.search.storage:
                    self._check_shared(storage, name)
                    self._start_folder(name)
                study = Study(storage, name, plan, self._goals)
            yield study

    def _start_folder(self, name: str) -> None:
        check_same_sweep(self._folder, self._plan, self._digests)
        plugins = plugins_of(self._plan.experiment)
        self._folder.start(
            self._plan.to_config(), study=name, contents=self._digests, plugins=plugins
        )

    def _check_shared(self, storage: Storage, name: str) -> None:
        is_in_database = name in (study.study_name for study in storage.optuna.get_all_studies())
        if is_in_database and not self._folder.is_started:
            raise UserError(
                f"The database has a sweep for {self._folder.path}, but here that folder is empty.",
                "Every machine must see the same folder. For a new sweep, choose another out=.",
            )
        if not is_in_database and self._folder.has_trials:
            raise UserError(
                f"{self._folder.path} holds trials that this database does not know.",
                "Give the search.storage that the sweep began with, or choose another out=.",
            )

    def _announce(self, standings: Standings) -> None:
        aims = " and ".join(f"{way} {metric}" for metric, way in self._goals.directions.items())
        notify(f"{self._plan.describe()}\nGoal: {aims}, on the validation split")
        if ended := len(standings.trials) - count_states([standings])["interrupted"]:
            notify(f"Resuming {self._folder.path}, where {ended} trials have ended.")


def _earlier_study(plan: StudyPlan) -> Path | None:
    if plan.search.start_from is None:
        return None
    earlier = SweepFolder(Path(plan.search.start_from))
    for folder in (earlier.study(plan.name), earlier):
        if folder.study_file.is_file():
            return folder.study_file
    raise ConfigError(f"search.start_from: {earlier.path} is not a sweep folder with a study.db.")


def _publish_overview(result: SweepResult, *, is_one_problem: bool) -> None:
    """The top of a sweep with several studies."""
    folder, studies, is_over = result.folder, result.studies, result.interruption is None
    listed = {study.plan.name: summary([study], is_over=is_over) for study in studies}
    if is_one_problem:
        overview = summary(studies, is_over=is_over)
        for study, trial in leaderboard(studies)[:1]:
            folder.set_best(study.folder.trial(trial.number))
    else:
        status = "complete" if any(study.ranked for study in studies) else "failed"
        overview = {"status": status if is_over else "interrupted", "trials": count_states(studies)}
        atomic.remove(folder.best.path)
    folder.start(
        {study.plan.name: study.plan.to_config() for study in studies}, studies=list(listed)
    )
    folder.write_trials(*table(studies))
    folder.write_result(overview | {"studies": listed})
