"""The summaries that are printed when a run ends, and the parts that other commands share."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from tpuexp.report.advice import Advice, advice_for_run
from tpuexp.report.formatting import PHASES, format_duration, format_number
from tpuexp.report.terminal import Terminal
from tpuexp.report.views import RunView, fold_spread, is_forecast, lost_to_naive, scores_by_column
from tpuexp.runs.remote.staging import with_urls
from tpuexp.runs.result import RunResult
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject

_MAX_COLUMNS = 30

CHOSEN_ON = "the weights were chosen on these examples, so it is a little too good"


def display_path(path: Path) -> str:
    """Return the shortest form of a path, quoted for pasting into a shell."""
    named = with_urls(str(path))  # the local copy of a bucket's folder goes by its URL
    is_below_here = named == str(path) and path.is_relative_to(Path.cwd())
    return shlex.quote(os.path.relpath(path) if is_below_here else named)


def show_metrics(terminal: Terminal, by_split: Mapping[str, Mapping[str, float]]) -> None:
    names = list(next(iter(by_split.values())))
    rows = [[n, *(format_number(m[n]) if n in m else "" for m in by_split.values())] for n in names]
    terminal.table(["metric", *by_split], rows)


def show_run(terminal: Terminal, folder: Path, result: RunResult) -> None:
    terminal.line()
    show_metrics(terminal, scores_by_column(result))
    terminal.line()
    show_advice(terminal, advice_for_run(RunView(folder)))
    show_time(terminal, "Time", [result])
    if result.trained_on_validation:
        terminal.line("The validation split was trained on, so its scores are too high.", "yellow")
    for text in lost_to_naive(result.metrics, result.baseline):
        terminal.paragraph(text, "yellow")
    show_members(terminal, result)
    assert result.value is not None
    outcome = f"Validation {result.metric} {format_number(result.value)}"
    if remark := _how_chosen(result):
        outcome += f" ({remark})"
    terminal.line(f"{outcome}, in {format_duration(result.seconds)}", "bold")
    show_saved(terminal, folder)


def show_naive(terminal: Terminal, result: RunResult, subject: str = "the ensemble") -> None:
    """For a forecast whose table of scores is not printed, give the score that it has to beat."""
    naive = [
        f"{format_number(scores[result.metric])} on the {split} split"
        for split, scores in result.baseline.items()
        if is_forecast(result.metrics) and result.metric in scores
    ]
    if naive:
        terminal.paragraph(
            f"The seasonal naive forecast has {result.metric} {' and '.join(naive)}."
        )
    for text in lost_to_naive(result.metrics, result.baseline, subject):
        terminal.paragraph(text, "yellow")


def _how_chosen(result: RunResult) -> str:
    if result.members:
        return CHOSEN_ON
    if result.folds:
        spread = format_number(fold_spread(result, result.metric) or 0.0)
        return f"out of fold; ± {spread} over {len(result.folds)} folds"
    if result.stages:
        last = result.stages[-1]
        number = last["best_epoch"] - result.epochs + last["epochs"]
        return f"epoch {number} of the last stage's {last['epochs']}"
    return f"epoch {result.best_epoch} of {result.epochs}" if result.epochs else ""


def show_members(terminal: Terminal, result: RunResult) -> None:
    """Print an ensemble's members, and nothing for any other run."""
    if result.members:
        terminal.table(*member_cells(result), text=2)


def member_cells(result: RunResult) -> tuple[list[str], list[list[str]]]:
    rows = [
        [own["run"], own["model"], f"{own['weight']:.2f}", format_number(own["value"])]
        for own in result.members
    ]
    return ["member", "model", "weight", result.metric], rows


def show_explanation(terminal: Terminal, explanation: JsonObject) -> None:
    importance, metric = explanation["importance"], explanation["metric"]
    terminal.paragraph(
        f"\nOn {explanation['examples']:,} examples, {metric} is "
        f"{format_number(explanation['value'])}. Shuffling a column makes it worse by this much, "
        f"as the mean and the standard deviation of {explanation['repeats']} shuffles:"
    )
    top = list(importance)[:_MAX_COLUMNS]
    rows = [[n, format_number(importance[n]), format_number(explanation["std"][n])] for n in top]
    terminal.table(["column", "importance", "±"], rows)
    if len(importance) > len(top):
        terminal.line(f"--json also gives the other {len(importance) - len(top):,} columns.")
    if photos := explanation.get("saliency"):
        terminal.paragraph("\nIn its most confident mistakes, the model looked most here:")
        rows = [[p["id"], p["truth"], p["predicted"], _brightest(p["map"])] for p in photos]
        terminal.table(["photo", "truth", "predicted", "where"], rows)


def _brightest(grid: list[list[float]]) -> str:
    cells = ((value, y, x) for y, row in enumerate(grid) for x, value in enumerate(row))
    value, *place = max(cells)
    row, column = (int(3 * (at + 0.5) / len(grid)) for at in place)
    words = f"{('top', '', 'bottom')[row]} {('left', '', 'right')[column]}".strip() or "middle"
    return words if value else "nowhere"


def show_time(terminal: Terminal, title: str, results: Sequence[RunResult]) -> None:
    seconds = {phase: sum(result.time.get(phase, 0) for result in results) for phase in PHASES}
    if any(seconds.values()):
        parts = (f"{PHASES[phase]} {format_duration(spent)}" for phase, spent in seconds.items())
        terminal.paragraph(f"{title}: {', '.join(parts)}", "dim")


def show_advice(terminal: Terminal, advice: Sequence[Advice]) -> None:
    for piece in advice:
        terminal.paragraph(f"{piece.topic}: {piece.text}", "yellow")
        if piece.overrides:
            terminal.line(f"  {shlex.join(piece.overrides)}", "cyan")
        terminal.line()


def show_saved(terminal: Terminal, folder: Path) -> None:
    report = ", with a report.html" if (folder / "report.html").is_file() else ""
    terminal.line(f"Saved in {display_path(folder)}{report}")


def show_best_so_far(terminal: Terminal, folder: Path) -> None:
    result = RunFolder(folder).read_result()
    if result and result.value is not None:
        when = f"{len(result.folds)} folds" if result.folds else f"epoch {result.best_epoch}"
        best = f"{result.metric} {format_number(result.value)} ({when})"
        remark = ", on a split that was trained on" if result.trained_on_validation else ""
        terminal.line(f"Best so far: validation {best}{remark}")
