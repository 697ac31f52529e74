"""The summaries that are printed when a run, a sweep, a compression or an export ends."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tpuexp.report.formatting import (
    PHASES,
    format_duration,
    format_number,
    format_param,
    short_keys,
)
from tpuexp.report.terminal import Terminal
from tpuexp.runs.remote.staging import with_urls
from tpuexp.runs.result import RunResult, TrialRecord

if TYPE_CHECKING:
    from tpuexp.report.advice import Advice
    from tpuexp.search.leaderboard import Leaderboard

_TOP_TRIALS = 5


def display_path(path: Path) -> str:
    """Return the shortest form of a path, quoted for pasting into a shell."""
    is_inside = path.is_relative_to(Path.cwd())
    named = with_urls(str(path))
    return shlex.quote(os.path.relpath(path) if is_inside and named == str(path) else named)


def show_metrics(terminal: Terminal, by_split: Mapping[str, Mapping[str, float]]) -> None:
    names = list(next(iter(by_split.values())))
    rows = [[n, *(format_number(m[n]) if n in m else "" for m in by_split.values())] for n in names]
    terminal.table(["metric", *by_split], rows)


def show_run(terminal: Terminal, folder: Path, result: RunResult) -> None:
    from tpuexp.report.advice import advice_for_run
    from tpuexp.report.views import RunView

    terminal.line()
    show_metrics(terminal, result.metrics)
    terminal.line()
    show_advice(terminal, advice_for_run(RunView(folder)))
    show_time(terminal, "Time", [result])
    if result.trained_on_validation:
        terminal.line("The validation split was trained on, so its scores are too high.", "yellow")
    epoch = f"epoch {result.best_epoch} of {result.epochs}"
    if result.stages:
        last = result.stages[-1]
        number = last["best_epoch"] - result.epochs + last["epochs"]
        epoch = f"epoch {number} of the last stage's {last['epochs']}"
    assert result.value is not None
    outcome = f"Validation {result.metric} {format_number(result.value)}"
    terminal.line(f"{outcome} ({epoch}), in {format_duration(result.seconds)}", "bold")
    show_saved(terminal, folder)


def show_time(terminal: Terminal, title: str, results: Sequence[RunResult]) -> None:
    seconds = {phase: sum(result.time.get(phase, 0) for result in results) for phase in PHASES}
    if any(seconds.values()):
        parts = (f"{PHASES[phase]} {format_duration(spent)}" for phase, spent in seconds.items())
        terminal.paragraph(f"{title}: {', '.join(parts)}", "dim")


def show_advice(terminal: Terminal, advice: Sequence["Advice"]) -> None:
    for piece in advice:
        terminal.paragraph(f"{piece.topic}: {piece.text}", "yellow")
        terminal.line(f"  {shlex.join(piece.overrides)}", "cyan")
        terminal.line()


def show_saved(terminal: Terminal, folder: Path) -> None:
    report = ", with a report.html" if (folder / "report.html").is_file() else ""
    terminal.line(f"Saved in {display_path(folder)}{report}")


def show_best_so_far(terminal: Terminal, folder: Path) -> None:
    from tpuexp.runs.run_folder import RunFolder

    result = RunFolder(folder).read_result()
    if result and result.value is not None:
        best = f"{result.metric} {format_number(result.value)} (epoch {result.best_epoch})"
        terminal.line(f"Best so far: validation {best}")


def show_leaderboard(
    terminal: Terminal,
    studies: Sequence["Leaderboard"],
    ranked: Sequence[tuple["Leaderboard", TrialRecord]],
) -> None:
    """Rank the studies of one problem. Each study's best trial is shown, wherever it ranks."""
    goals, metrics = studies[0].goals, list(studies[0].goals.directions)
    if len(metrics) > 1:
        front = {id(trial) for trial in goals.pareto_front([trial for _, trial in ranked])}
        title, shown = "Pareto front", [pair for pair in ranked if id(pair[1]) in front]
    else:
        shown = [
            (s, t) for place, (s, t) in enumerate(ranked) if place < _TOP_TRIALS or t is s.ranked[0]
        ]
        title = "Leaderboard"
    keys = short_keys(list(dict.fromkeys(key for s in studies for key in s.plan.space.keys)))
    names = ["study"] if len(studies) > 1 else []

    def row(study: "Leaderboard", trial: TrialRecord) -> list[str]:
        scores = [_with_spread(trial.measures[m], trial.deviations.get(m)) for m in metrics]
        params = [format_param(trial.params[key]) if key in trial.params else "" for key in keys]
        return [*(study.plan.name for _ in names), str(trial.number), *scores, *params]

    terminal.line()
    terminal.line(f"{title} for {studies[0].plan.composition.choices['problem']}", "bold")
    header = [*names, "trial", *metrics, *keys.values()]
    terminal.table(header, [row(*pair) for pair in shown], text=len(names))
    for study in studies:
        for spread in study.rerun_scores():
            name = f"{study.plan.name} trial".strip().capitalize()
            seeds = f"{len(spread.values)} of {spread.seeds} seeds"
            value = _with_spread(spread.mean, spread.deviation)
            terminal.line(f"{name} {spread.trial} on {seeds}: {goals.first} {value}")


def failure_lines(studies: Sequence["Leaderboard"], folder: Path) -> list[str]:
    """Explain why no trial completed, and what to try."""
    trials = [trial for study in studies for trial in study.trials]
    states = Counter(trial.state for trial in trials)
    causes = Counter(
        f"{t.state}: {t.reason}" for t in trials if t.state in ("failed", "infeasible")
    )
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    hints = {
        "diverged": "The loss was not finite: lower hparams.learning_rate, or set clip_norm.",
        "failed": f"Each trial's traceback is in its train.log, under {display_path(folder)}.",
        "infeasible": "Narrow the space, loosen the constraints or lower the batch size.",
    }
    return [
        f"No trial completed: {counts or 'none was started'}.",
        *(f"  {count} × {cause}" for cause, count in causes.most_common(4)),
        *(hint for state, hint in hints.items() if states[state]),
    ]


def _with_spread(mean: float, deviation: float | None) -> str:
    return format_number(mean) + ("" if deviation is None else f" ± {format_number(deviation)}")


class Change(NamedTuple):
    """One measure of a model, before and after it was compressed or exported."""

    title: str
    before: float
    after: float
    format_cost: Callable[[float], str] | None = None
    """Set for a cost, which is compared as a ratio. A score is compared as a difference."""


def show_changes(terminal: Terminal, titles: tuple[str, str], changes: Sequence[Change]) -> None:
    rows = []
    for title, before, after, format_cost in changes:
        if format_cost:
            change = f"×{after / before:.2g}" if before else ""
        else:
            difference = round(after - before, 4) if abs(before) < 1e3 else after - before
            change = ("+" if difference > 0 else "") + format_number(difference)
        show = format_cost or format_number
        rows.append([title, show(before), show(after), change])
    terminal.table(["", *titles, "change"], rows)
