"""Figures of how runs went."""

from collections.abc import Mapping
from itertools import cycle, groupby
from typing import Any

from tpuexp.report.facts import RunFacts
from tpuexp.report.page.figure import BLUE, GREY, ORANGE, PALETTE, Figure, dots, figure, label, line
from tpuexp.report.text import PHASES


def learning_curves(run: RunFacts) -> list[Figure]:
    rows, metric = run.history, run.result.metric
    epochs = [row["epoch"] for row in rows]
    figures = []
    for name in dict.fromkeys([metric, "loss"]):
        values = [row["validation"].get(name) for row in rows]
        traces = [line(epochs, values, "validation", BLUE)]
        if name == "loss":
            traces.append(line(epochs, [row["train"]["loss"] for row in rows], "training", ORANGE))
        if (best := run.result.best_epoch) in epochs:
            ring = {"symbol": "circle-open", "size": 14, "line": {"width": 2}}
            traces.append(
                dots([best], [values[epochs.index(best)]], "best epoch", ["best"], **ring)
            )
        figures.append(figure(traces, _epoch_axis(len(rows)), name, **_stage_marks(rows)))
    return figures


def overlaid_curves(runs: Mapping[str, RunFacts]) -> list[Figure]:
    metrics = dict.fromkeys(run.result.metric for run in runs.values() if run.history)
    curves = dict.fromkeys([*(("validation", m) for m in (*metrics, "loss")), ("train", "loss")])
    axis = _epoch_axis(max(len(run.history) for run in runs.values()))
    figures = []
    for split, metric in curves:
        traces = []
        for (name, run), colour in zip(runs.items(), cycle(PALETTE), strict=False):
            rows = [row for row in run.history if metric in row[split]]
            values = [row[split][metric] for row in rows]
            traces.append(line([row["epoch"] for row in rows], values, name, colour))
        figures.append(figure(traces, axis, f"{split} {metric}", showlegend=True))
    return figures


def time_spent(run: RunFacts) -> Figure:
    seconds = [run.result.time.get(phase, 0) for phase in PHASES]
    bars: dict[str, Any] = {
        "type": "bar",
        "orientation": "h",
        "x": seconds,
        "y": list(PHASES.values()),
    }
    bars |= {"marker": {"color": BLUE}, "hovertemplate": "%{y}: %{x:.1f} s<extra></extra>"}
    return figure([bars], "seconds", {"autorange": "reversed"}, height=250)


def _epoch_axis(epochs: int) -> dict[str, Any]:
    return {"title": "epoch", **({"dtick": 1} if epochs <= 12 else {})}


def _stage_marks(rows: list[dict[str, Any]]) -> dict[str, Any]:
    shapes, notes = [], []
    for name, members in groupby(rows, key=lambda row: row.get("stage")):
        if name:
            start = next(members)["epoch"] - 0.5
            place = {"yref": "paper", "showarrow": False, "xanchor": "left", "yanchor": "bottom"}
            notes.append({"text": label(f"stage: {name}"), "x": start, "y": 1, **place})
            edge = {"type": "line", "x0": start, "x1": start, "yref": "paper", "y0": 0, "y1": 1}
            shapes.append(edge | {"line": {"color": GREY, "width": 1, "dash": "dash"}})
    return {"shapes": shapes, "annotations": notes}
