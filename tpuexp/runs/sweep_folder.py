"""Reads and writes the folder of a sweep, and finds the run that it stands for."""

import contextlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tpuexp.config.overrides import format_value
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.runs.damage import check_model, is_damaged, set_aside_if_damaged
from tpuexp.runs.folder import Folder, kind_of, read_json
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.spreadsheet import write_csv

RERUN_TO_UPDATE = "Run the sweep's command again: it trains nothing, and adds that."


class SweepFolder(Folder):
    kind = "sweep"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.study_file = path / "study.db"
        self.locks = path / ".locks"
        self.worker_logs = path / "workers"
        self.shared_stages = path / ".stages"
        self.best = RunFolder(path / "best")
        self.ensemble = RunFolder(path / "ensemble")

    @property
    def has_trials(self) -> bool:
        return (self.path / "trials").is_dir()

    def study(self, name: str) -> "SweepFolder":
        return SweepFolder(self.path / "studies" / name)

    def trial(self, number: int, seed: int | None = None) -> RunFolder:
        """Return a trial's run folder, or with `seed` that of its rerun with this seed."""
        path = self.path / "trials" / str(number)
        return RunFolder(path if seed is None else path / "seeds" / str(seed))

    def started_runs(self) -> list[tuple[int, int | None]]:
        """Return the trial number and the seed of each run that has a folder."""

        def numbers(folder: Path) -> list[int]:
            return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())

        return [
            (number, seed)
            for number in numbers(self.path / "trials")
            for seed in (None, *numbers(self.trial(number).path / "seeds"))
        ]

    def set_best(self, run: RunFolder) -> None:
        """Copy the run to `best/`, unless it is there already."""
        if self.best.model_file.is_file() and self.best.read_result() == run.read_result():
            return
        atomic.remove_partial(self.path)
        with atomic.replacing(self.best.path) as scratch:
            scratch.mkdir()
            for item in run.path.iterdir():
                if item.is_file():
                    with atomic.replacing(scratch / item.name) as copy:
                        shutil.copyfile(item, copy)
                elif item.name != "seeds":
                    shutil.copytree(item, scratch / item.name)

    def set_aside_damaged_models(self) -> None:
        """Let a resumed sweep copy `best/` again, or refuse if no whole copy of it is left."""
        sweeps = [self, *(SweepFolder(path) for path in self.path.glob("studies/*"))]
        runs = [sweep.trial(*run) for sweep in sweeps for run in sweep.started_runs()]
        for best in (sweep.best for sweep in sweeps if is_damaged(sweep.best.model_file)):
            copies = (run.model_file for run in runs if run.read_result() == best.read_result())
            if not any(file.is_file() and not is_damaged(file) for file in copies):
                check_model(best.model_file)
        for run in (*runs, *(sweep.best for sweep in sweeps)):
            set_aside_if_damaged(run)

    def drop_best(self) -> None:
        atomic.remove(self.best.path)

    def write_trials(self, columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> None:
        def cell(value: object) -> object:
            return format_value(value) if isinstance(value, list | dict | bool) else value

        cells = ([cell(row.get(column)) for column in columns] for row in rows)
        write_csv(self.path / "trials.csv", [columns, *cells])

    def write_result(self, content: Mapping[str, object]) -> None:
        atomic.write_json(self.path / "result.json", {"format": FORMAT, **content})

    def write_leaderboard(self, content: Mapping[str, object]) -> None:
        """Write the trials in full, for readers that cannot open the study."""
        atomic.write_json(self.path / "standings.json", {"format": FORMAT, **content})

    def discard_if_untrained(self) -> None:
        """Leave `out` free for the corrected command, if a mistake came before any training."""
        with contextlib.suppress(OSError):  # a study in it was trained
            for study in (self.path / "studies").iterdir():
                study.rmdir()
            (self.path / "studies").rmdir()
        if not self.has_trials and not (self.path / "studies").exists():
            names = ["study.db", "trials.csv", "standings.json", "result.json"]
            files = [self.path / name for name in (*names, "config.yaml", "manifest.json")]
            for path in (self.worker_logs, self.locks, self.shared_stages, *files):
                atomic.remove(path)

    def remove_empty_logs(self) -> None:
        with contextlib.suppress(OSError):  # it holds the log of a worker that died
            self.worker_logs.rmdir()


def open_run(path: Path) -> RunFolder:
    """Return the trained run that a run or sweep folder stands for."""
    run = best_run(SweepFolder(path)) if kind_of(path) == "sweep" else RunFolder(path)
    result = run.read_result()
    if not (result and result.status == "complete"):
        state = f"{result.status} ({result.reason})" if result else "unfinished"
        raise UserError(f"{run.path} has no model: the run is {state}.")
    if not run.model_file.is_file():
        raise UserError(
            f"{run.path} has no model.keras; of a sweep's trials, only the best few keep one.",
            f"This trains it again: tpuexp experiment={run.path / 'config.yaml'}",
        )
    check_model(run.model_file)
    return run


def open_best_runs(path: Path, count: int) -> list[RunFolder]:
    """Return the runs of a sweep's best `count` trials, best first."""
    open_run(path)  # refuses a folder that has no trained model
    if kind_of(path) != "sweep":
        raise UserError(f"{path} is one run. To average several models, give a sweep folder.")
    if "best_runs" not in read_json(path / "result.json"):
        raise UserError(f"{path} does not list its best runs.", RERUN_TO_UPDATE)
    runs = list(kept_runs(path).values())
    if len(runs) < count:
        raise UserError(
            f"{path} has the models of its best {len(runs)} trials, not of {count}.",
            "A sweep keeps as many as search.keep says.",
        )
    return runs[:count]


def kept_runs(sweep: Path) -> dict[str, RunFolder]:
    """Return the trials that have kept their model, best first, by their paths in the sweep."""
    names = SweepFolder(sweep).read("result.json").get("best_runs", [])
    return {name: run for name in names if (run := RunFolder(sweep / name)).model_file.is_file()}


def best_run(folder: SweepFolder) -> RunFolder:
    if folder.best.is_started:
        return folder.best
    result = folder.read("result.json")
    if "best_trial" in result and "studies" not in result:  # killed while best/ was replaced
        return folder.trial(result["best_trial"])
    if studies := folder.manifest.get("studies"):
        raise UserError(
            f"{folder.path} has no one best run. Give one of its studies:",
            *(f"  {folder.study(name).path}" for name in studies[:8]),
        )
    raise UserError(f"{folder.path} has no complete trial yet.")
