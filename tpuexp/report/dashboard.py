"""Draws the screen of `tpuexp watch`."""

from collections.abc import Mapping, Sequence

import plotille
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tpuexp.report import formatting
from tpuexp.report.formatting import format_number, printable, with_spread
from tpuexp.report.monitor import JobMonitor
from tpuexp.report.summaries import display_path, member_cells
from tpuexp.report.terminal import STATE_STYLES
from tpuexp.report.views import RunView, StudyView
from tpuexp.typing import JsonObject

_LABEL_WIDTH = 8


def screen(job: JobMonitor, width: int, height: int, *, with_keys: bool) -> RenderableType:
    lines = [_text(line, style) for line, style in status_lines(job)]
    parts: list[RenderableType] = [*lines, Text()]
    has_table = bool(job.studies or job.probe)
    room = height - len(parts) - (2 if with_keys else 0)
    if job.run and job.run.history:
        rows = min(max(room * 2 // 5 if has_table else room - 3, 3), 14)
        parts += [_curves(job.run, width, rows), Text()]
        room -= rows + 3
    if job.probe:
        parts.append(_probe(job, max(room - 3, 1)))
    elif job.studies:
        parts.append(_trials(job.studies, max(room - 2, 1), width))
    elif job.run and job.run.result.members:
        header, cells = member_cells(job.run.result)
        parts.append(_table(header, [(row, "") for row in cells], text=2))
    if with_keys:
        menu = [f"{n} {name}" for n, name in enumerate(job.probe_names[:9], 1)]
        keys = [f"probes: {'  '.join(menu)}"] if menu else []
        if job.probe:
            keys.append("0 back")
        parts += [Text(), _text("   ".join([*keys, "q quit"]), "dim")]
    return Group(*parts)


def status_lines(job: JobMonitor) -> list[tuple[str, str]]:
    """Return the lines at the top of the screen, each with its style."""
    state = "running" if job.is_running else job.result.get("status", "starting")
    if not (job.is_running or job.is_over):
        state = "unfinished, and not running on this machine"
    facts = [state]
    if job.studies:
        ended = sum(t.state != "interrupted" for study in job.studies for t in study.trials)
        budget = sum(study.budget or 0 for study in job.studies)
        facts.append(f"{ended} of {budget} trials" if budget else f"{ended} trials")
    if job.result.get("value") is not None:
        which = "best"
        if job.run and not (job.studies or job.run.result.best_epoch):
            which = job.run.validation_name
        facts.append(f"{which} {job.result['metric']} {format_number(job.result['value'])}")
    if ensemble := job.result.get("ensemble"):
        facts.append(f"ensemble {format_number(ensemble['value'])}")
    if job.result.get("chosen_on_validation") or ensemble:
        facts.append("which its weights were chosen on")
    if job.result.get("trained_on_validation"):
        facts.append("trained on validation")
    lines = [(f"{display_path(job.path)}: {', '.join(facts)}", "bold")]
    parts = []
    if job.studies and job.run:
        *_, before, kind, name = job.run.folder.path.parts
        parts.append(f"trial {before}, seed {name}" if kind == "seeds" else f"trial {name}")
    if job.run and job.run.fold_count and not job.run.result.members:
        parts.append(_folds(job.run))
    if status := job.status:
        if status["stage"]:
            parts.append(f"stage {status['stage']}")
        parts.append(f"epoch {status['epoch']}/{status['epochs']}")
        parts.append(f"step {status['step']:,}/{status['steps']:,}")
        parts.append(f"{status['examples_a_second']:,.0f} examples/s")
    elif job.run and job.is_over and job.run.result.reason:
        parts.append(job.run.result.reason)
    elif job.is_running and not job.run:
        parts.append("preparing")
    return [*lines, (", ".join(parts), "")] if parts else lines


def _folds(run: RunView) -> str:
    """Name the fold whose curves are drawn, and give the scores of those that have ended."""
    scores = " ".join(format_number(fold["value"]) for fold in run.result.folds)
    if run.result.status == "complete":
        last = " (the curves are the last one's)" if run.history else ""
        return f"{run.fold_count} folds: {scores}{last}"
    number = min(len(run.result.folds) + 1, run.fold_count)
    return f"fold {number}/{run.fold_count}" + (f" (so far {scores})" if scores else "")


def probe_cells(rows: Sequence[JsonObject]) -> tuple[list[str], list[list[str]]]:
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(key, "") for key in header] for row in rows]
    return header, [[c if isinstance(c, str) else format_number(c) for c in row] for row in cells]


def _curves(run: RunView, width: int, rows: int) -> Table:
    def values(split: str, name: str) -> list[float]:
        return [row[split][name] for row in run.histories[-1] if name in row[split]]

    metric = run.result.metric
    losses = {"loss": values("validation", "loss"), "training": values("train", "loss")}
    charts = [losses]
    if metric not in ("loss", ""):
        charts.insert(0, {metric: values("validation", metric)})
    grid = Table.grid(padding=(0, 2))
    grid.add_row(*(_chart(chart, width // len(charts) - 2, rows) for chart in charts))
    return grid


def _chart(curves: Mapping[str, list[float]], width: int, rows: int) -> Text:
    every = [value for values in curves.values() for value in values]
    low, high, epochs = min(every), max(every), max(map(len, curves.values()))
    columns = max(width - _LABEL_WIDTH - 2, 8)
    # A Braille character has 2 by 4 dots, and the value 1 must land on the last dot.
    ends = (dots / (dots - 1) for dots in (2 * columns, 4 * rows))
    canvas = plotille.Canvas(columns, rows, 0, 0, *ends, mode="names")
    chart = Text(" " * (_LABEL_WIDTH + 1), no_wrap=True, overflow="ellipsis")
    for (name, values), colour in zip(curves.items(), ("cyan", "yellow"), strict=False):
        chart.append(f"{printable(name)} {format_number(values[-1])}  ", colour)
        points = [
            (n / max(epochs - 1, 1), (v - low) / (high - low or 1)) for n, v in enumerate(values)
        ]
        for start, end in zip(points, points[1:] or points, strict=False):
            canvas.line(*start, *end, color=colour)
    labels = {0: format_number(high), rows - 1: format_number(low)}
    for row, line in enumerate(canvas.plot().splitlines()):
        chart.append(f"\n{labels.get(row, ''):>{_LABEL_WIDTH}}│", "dim")
        chart.append_text(Text.from_ansi(line))
    return chart.append(f"\n{'':>{_LABEL_WIDTH}} {'epoch 1':<{columns - 6}}{epochs:>6}", "dim")


def _probe(job: JobMonitor, max_rows: int) -> RenderableType:
    rows = job.probe_reply.get("rows")
    if not rows:
        waiting = "nothing to show" if rows is not None else "waiting for the job's next step"
        return _text(f"{job.probe}: {job.probe_reply.get('error', waiting)}", "dim")
    title = f"{job.probe}, at step {job.probe_reply['step']:,}"
    if len(rows) > max_rows:
        title += f": {max_rows} of {len(rows)} rows; --probe {job.probe} prints all"
    header, cells = probe_cells(rows[:max_rows])
    return Group(_text(title, "bold"), _table(header, [(row, "") for row in cells], text=1))


def _trials(studies: Sequence[StudyView], max_rows: int, width: int) -> Table:
    """List the best few trials, and then the latest ones."""
    keys = formatting.short_keys(key for study in studies for key in study.keys)
    goals = list(dict.fromkeys(goal for study in studies for goal in study.goals))
    names = ["study"] if len(studies) > 1 else []
    best = [(study, trial) for study in studies for trial in study.ranked[: 1 if names else 3]]
    latest = [(s, t) for s in reversed(studies) for t in reversed(s.trials) if (s, t) not in best]
    rows = []
    for study, trial in [*best, *latest][:max_rows]:
        is_best = trial in study.ranked[:1]
        state = "best" if is_best else trial.state.replace("interrupted", "running")
        cells = [*([study.name] if names else []), str(trial.number), state]
        scores = {g: with_spread(v, trial.deviations.get(g)) for g, v in trial.measures.items()}
        cells += [scores.get(goal, "") for goal in goals]
        cells.append(formatting.format_duration(trial.seconds))
        cells += formatting.format_params(trial.params, keys).values()
        rows.append((cells, "green" if is_best else STATE_STYLES.get(state, "")))
    header = [*names, "trial", "state", *goals, "time", *keys.values()]
    # Leave out the last columns if the screen is too narrow for them.
    columns = zip(header, *(cells for cells, _ in rows), strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    fitting = max(n for n in range(1, len(header) + 1) if n == 1 or sum(widths[:n]) <= width + 2)
    return _table(header[:fitting], [(c[:fitting], style) for c, style in rows], len(names) + 2)


def _table(header: Sequence[str], rows: Sequence[tuple[Sequence[str], str]], text: int) -> Table:
    """Each row comes with its style. The first `text` columns are aligned left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(header):
        table.add_column(_text(title), justify="left" if position < text else "right", no_wrap=True)
    for cells, style in rows:
        table.add_row(*map(_text, cells), style=style)
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
