"""What `run`, `sweep` and `load` return: views of a folder, which read it anew each time."""

import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import Event, Notice, listening
from tpuexp.data.inventory import in_use
from tpuexp.deploy import inference
from tpuexp.deploy.run_data import members_for
from tpuexp.report.formatting import format_number
from tpuexp.report.page.render import render_summary
from tpuexp.report.views import load_studies
from tpuexp.runs.channel import is_running
from tpuexp.runs.folder import Folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import SweepFolder, best_run
from tpuexp.scripting.background import Background

_SECONDS_A_LOOK = 0.2


@dataclass(frozen=True)
class Trial:
    number: int
    state: str
    value: float | None
    params: Mapping[str, Any]
    metrics: Mapping[str, float]
    """On the validation split."""
    seconds: float
    study: str
    """Empty, unless the sweep lists entries."""


class _Trained:
    def __init__(self, folder: Path, background: Background | None = None) -> None:
        self.folder, self._background = folder, background

    @property
    def status(self) -> str:
        """`running`, `complete`, `diverged`, `failed` or `interrupted`."""
        return "running" if self._is_running() else str(self._result.get("status", "interrupted"))

    @property
    def metric(self) -> str | None:
        return self._result.get("metric")

    @property
    def value(self) -> float | None:
        """Of `metric`, on the validation split."""
        return self._result.get("value")

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """By split."""
        return dict(self._result.get("metrics", {}))

    @property
    def config(self) -> dict[str, Any]:
        return Folder(self.folder).read_config() if Folder(self.folder).has_config else {}

    def stream(self) -> Iterator[dict[str, Any]]:
        """Each epoch's row of `metrics.jsonl`: those so far, and then each as it ends."""
        given: dict[Path, int] = {}
        finished: set[Path] = set()
        while True:
            is_last_look = not self._is_running()
            for run, tags in self._runs():
                if run.path not in finished:
                    result = run.read_result()
                    rows = run.read_history()[given.setdefault(run.path, 0) :]
                    given[run.path] += len(rows)
                    if result and result.status in ("complete", "diverged"):
                        finished.add(run.path)
                    yield from (tags | row for row in rows)
            if is_last_look:
                return
            time.sleep(_SECONDS_A_LOOK)

    def wait(self) -> Self:
        while self._is_running():
            time.sleep(_SECONDS_A_LOOK)
        return self

    def stop(self) -> None:
        """End what `wait=False` began, once it is saved. The same `out` resumes it."""
        if self._background:
            self._background.stop()
        elif self._is_running():
            raise UserError(f"Another process is training in {self.folder}. Stop it there.")

    def predict(
        self,
        data: Any = None,
        *,
        split: str = "test",
        probabilities: bool = False,
        average: int = 1,
        trainer: str | None = None,
    ) -> list[dict[str, Any]]:
        """A row for each example of `data`: a path, a data frame or a list of dicts."""
        with self._members(data, split, average, trainer, labelled=False) as members:
            header, *rows = inference.predictions(members, probabilities=probabilities)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def evaluate(
        self,
        data: Any = None,
        *,
        split: str = "validation",
        average: int = 1,
        trainer: str | None = None,
    ) -> dict[str, float]:
        with self._members(data, split, average, trainer, labelled=True) as members:
            return inference.evaluate(members)

    def __repr__(self) -> str:
        outcome = (
            f", {self.metric} {format_number(value)}" if (value := self.value) is not None else ""
        )
        return f"<{type(self).__name__} {self.folder}: {self.status}{outcome}>"

    def _repr_html_(self) -> str:
        return render_summary(self.folder, self.status)

    @property
    def _result(self) -> dict[str, Any]:
        return Folder(self.folder).read("result.json")

    def _is_running(self) -> bool:
        return self._background.is_alive() if self._background else is_running(self.folder)

    def _runs(self) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
        yield RunFolder(self.folder), {}

    @contextmanager
    def _members(
        self, data: Any, split: str, average: int, trainer: str | None, *, labelled: bool
    ) -> Iterator[list[inference.Member]]:
        how: dict[str, Any] = {"average": average, "trainer": {"name": trainer} if trainer else {}}
        with in_use(), listening(_warn), _as_path(data) as path:
            yield members_for(str(self.folder), path, split, labelled=labelled, **how)


class Run(_Trained):
    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch."""
        return RunFolder(self.folder).read_history()


class Sweep(_Trained):
    """Its scores and predictions are those of its best run."""

    @property
    def best(self) -> Run:
        return Run(best_run(SweepFolder(self.folder)).path)

    @property
    def params(self) -> dict[str, Any]:
        """Of the best trial."""
        return dict(self._result.get("params", {}))

    @property
    def trials(self) -> list[Trial]:
        return [
            Trial(
                t.number, t.state, t.measures.get(s.metric), t.params, t.measures, t.seconds, s.name
            )
            for s in (load_studies(self.folder) if Folder(self.folder).has_config else ())
            for t in s.trials
        ]

    def _runs(self) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
        sweep = SweepFolder(self.folder)
        for name in sweep.manifest.get("studies", [""]) if sweep.is_started else ():
            study = sweep.study(name) if name else sweep
            for number, seed in study.started_runs():
                tags = {"trial": number, "seed": seed, "study": name or None}
                yield study.trial(number, seed), {k: v for k, v in tags.items() if v is not None}


def _warn(event: Event) -> None:
    if isinstance(event, Notice) and event.warning:
        warnings.warn(event.text, stacklevel=2)


@contextmanager
def _as_path(data: Any) -> Iterator[str | None]:
    if data is None or isinstance(data, str | os.PathLike):
        yield None if data is None else os.fspath(data)
        return
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if isinstance(data, list):  # pyarrow would take its columns from the first row alone
            names = dict.fromkeys(name for row in data for name in row)
            data = {name: [row.get(name) for row in data] for name in names}
        table = pa.table(data)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"Cannot read this {type(data).__name__} as a table: {first_line(error)}",
            "Give a path, a data frame, or a list with a dict for each row.",
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        parquet.write_table(table, file := Path(folder, "rows.parquet"))
        yield str(file)
