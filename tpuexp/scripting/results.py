"""The results of `run`, `sweep` and `load`. Each attribute is read from the folder on every use."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, overload

from tpuexp.core.errors import UserError
from tpuexp.deploy import explaining, inference
from tpuexp.report.formatting import format_number
from tpuexp.report.page.render import add_explanation, render_summary
from tpuexp.report.views import load_studies
from tpuexp.runs.channel import is_running
from tpuexp.runs.folder import Folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import SweepFolder, best_run
from tpuexp.scripting.background import Background
from tpuexp.scripting.predicting import Request
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    from tpuexp.scripting.frames import Frame

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep.

    Attributes:
        number: The trial's number within its study.
        state: `complete`, `pruned`, `diverged`, `infeasible`, `failed` or `interrupted`.
        value: Its score on the sweep's metric, if it has one.
        params: The value of each searched key.
        metrics: Its metrics on the validation split.
        seconds: How long it trained.
        study: The name of its study. This is empty unless the sweep lists entries.
    """

    number: int
    state: str
    value: float | None
    params: JsonObject
    metrics: Mapping[str, float]
    seconds: float
    study: str


class _Result:
    def __init__(self, folder: Path, background: Background | None = None) -> None:
        self.folder, self._background = folder, background

    @property
    def status(self) -> str:
        """One of `running`, `complete`, `diverged`, `failed` and `interrupted`."""
        return "running" if self._is_running() else str(self._result.get("status", "interrupted"))

    @property
    def metric(self) -> str | None:
        """The name of the metric that picks the best epoch or trial."""
        return self._result.get("metric")

    @property
    def value(self) -> float | None:
        """The value of `metric` on the validation split, or None if there is none yet."""
        return self._result.get("value")

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """All metrics, by split and then by name."""
        return dict(self._result.get("metrics", {}))

    @property
    def config(self) -> JsonObject:
        """The resolved config, as it is saved in `config.yaml`."""
        return Folder(self.folder).read_config() if Folder(self.folder).has_config else {}

    def stream(self) -> Iterator[JsonObject]:
        """Yield each epoch's row of `metrics.jsonl`: those so far, and then each as it ends."""
        yielded: dict[Path, int] = {}
        finished: set[Path] = set()
        while True:
            is_last_poll = not self._is_running()
            for run, tags in self._runs():
                if run.path not in finished:
                    result = run.read_result()
                    rows = run.read_history()[yielded.setdefault(run.path, 0) :]
                    yielded[run.path] += len(rows)
                    if result and result.status in ("complete", "diverged"):
                        finished.add(run.path)
                    yield from (tags | row for row in rows)
            if is_last_poll:
                return
            time.sleep(_POLL_SECONDS)

    def wait(self) -> Self:
        """Block until training has ended, and return this object."""
        while self._is_running():
            time.sleep(_POLL_SECONDS)
        return self

    def stop(self) -> None:
        """Save and stop training that `wait=False` started. The same `out` resumes it."""
        if self._background:
            self._background.stop()
        elif self._is_running():
            raise UserError(f"Another process is training in {self.folder}. Stop it there.")

    @overload
    def predict(
        self,
        data: object = ...,
        *,
        split: str = ...,
        probabilities: bool = ...,
        long: bool = ...,
        average: int = ...,
        trainer: str | None = ...,
        query: str | None = ...,
        frame: Literal[False] = ...,
    ) -> list[JsonObject]: ...

    @overload
    def predict(
        self,
        data: object = ...,
        *,
        split: str = ...,
        probabilities: bool = ...,
        long: bool = ...,
        average: int = ...,
        trainer: str | None = ...,
        query: str | None = ...,
        frame: bool,
    ) -> "Frame": ...

    def predict(
        self,
        data: object = None,
        *,
        split: str = "test",
        probabilities: bool = False,
        long: bool = False,
        average: int = 1,
        trainer: str | None = None,
        query: str | None = None,
        frame: bool = False,
    ) -> "list[JsonObject] | Frame":
        """Return a row of predictions for each example, as `tpuexp predict` writes them.

        Args:
            data: A path or URL, a data frame or a list of dicts. By default, the run's own data.
            split: Which split of the run's own data to use, if `data` is not given.
            probabilities: Whether to add a column with the probability of each class.
            long: For a forecast, whether to give a row for each series and time.
            average: For a sweep, how many of the best trials to average.
            trainer: The name of the trainer to predict on, such as `"cpu"`.
            query: The SQL to run on the database at `data`, or else on the run's own.
            frame: Whether to return a data frame in the data's own types. It is of the same
                library as `data`, and has its index. For other data it is a pandas frame.
        """
        request = Request(self.folder, data, split, average, trainer, query)
        if frame:
            return request.frame(probabilities=probabilities, long=long)
        with request.members(labelled=False) as members:
            header, *rows = inference.predictions(members, probabilities=probabilities, long=long)
        return [dict(zip(map(str, header), row, strict=True)) for row in rows]

    def evaluate(
        self,
        data: object = None,
        *,
        split: str = "validation",
        average: int = 1,
        trainer: str | None = None,
        query: str | None = None,
    ) -> dict[str, float]:
        """Return the metrics on labelled data. The arguments are those of `predict`."""
        with Request(self.folder, data, split, average, trainer, query).members(
            labelled=True
        ) as members:
            return inference.evaluate(members)

    def explain(
        self,
        data: object = None,
        *,
        split: str = "validation",
        examples: int = explaining.DEFAULT_EXAMPLES,
        trainer: str | None = None,
        query: str | None = None,
    ) -> JsonObject:
        """Return what `tpuexp explain --json` prints: each column's `importance`, and more.

        `examples` is the size of the sample, and the other arguments are those of `predict`. On
        the validation split, the result also goes into the report.
        """
        request = Request(self.folder, data, split, 1, trainer, query)
        with request.members(labelled=True) as (member,):
            explanation = explaining.explain(member, examples)
            if member.split_name == "validation":
                add_explanation(self.folder, member.run, explanation)
        return explanation

    def __repr__(self) -> str:
        value = self.value
        score = "" if value is None else f", {self.metric} {format_number(value)}"
        if self._result.get("trained_on_validation"):
            score += " on a split that was trained on"
        return f"<{type(self).__name__} {self.folder}: {self.status}{score}>"

    def _repr_html_(self) -> str:
        return render_summary(self.folder, self.status)

    @property
    def _result(self) -> JsonObject:
        return Folder(self.folder).read("result.json")

    def _is_running(self) -> bool:
        return self._background.is_alive() if self._background else is_running(self.folder)

    def _runs(self) -> Iterator[tuple[RunFolder, JsonObject]]:
        yield RunFolder(self.folder), {}


class Run(_Result):
    """A training run, finished or not, which `tpuexp.run` or `tpuexp.load` returns."""

    @property
    def history(self) -> list[JsonObject]:
        """The rows of `metrics.jsonl`, one for each epoch so far."""
        return RunFolder(self.folder).read_history()


class Sweep(_Result):
    """A sweep, finished or not. Its scores and predictions are those of its best run."""

    @property
    def best(self) -> Run:
        """The run of the best trial."""
        return Run(best_run(SweepFolder(self.folder)).path)

    @property
    def ensemble(self) -> Run:
        """The run of the ensemble of its best trials."""
        folder = SweepFolder(self.folder).ensemble
        if not folder.is_started:
            raise UserError(f"{self.folder} has no ensemble. A sweep makes one as it ends.")
        return Run(folder.path)

    @property
    def params(self) -> JsonObject:
        """The best trial's value for each searched key."""
        return dict(self._result.get("params", {}))

    @property
    def trials(self) -> list[Trial]:
        """Every trial that has started, in all studies."""
        if not Folder(self.folder).has_config:
            return []
        return [
            Trial(
                number=trial.number,
                state=trial.state,
                value=trial.measures.get(study.metric),
                params=trial.params,
                metrics=trial.measures,
                seconds=trial.seconds,
                study=study.name,
            )
            for study in load_studies(self.folder)
            for trial in study.trials
        ]

    def _runs(self) -> Iterator[tuple[RunFolder, JsonObject]]:
        sweep = SweepFolder(self.folder)
        if not sweep.is_started:
            return
        for name in sweep.manifest.get("studies", [""]):
            study = sweep.study(name) if name else sweep
            for number, seed in study.started_runs():
                tags = {"trial": number, "seed": seed, "study": name or None}
                yield study.trial(number, seed), {k: v for k, v in tags.items() if v is not None}
