"""Builds Plotly figures as plain dicts, because Plotly's classes are slow to import and use."""

import html
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby

import numpy as np

from tpuexp.report.formatting import PHASES, printable
from tpuexp.report.views import RunView, class_scores
from tpuexp.typing import JsonObject

Figure = dict[str, object]
Trace = dict[str, object]
Axis = str | Mapping[str, object]

# Each is legible on white and on near-black, and they differ under the common colour blindnesses.
BLUE, ORANGE, GREEN, RED, GREY = "#3987e5", "#e8890c", "#1baf7a", "#e0455b", "#8b93a1"
PALETTE = (BLUE, ORANGE, GREEN, "#b06fe0", RED, "#22b3c7", "#b5a012", GREY)
_FAINT_ORANGE = "rgba(232, 137, 12, 0.2)"
MAX_CLASSES = 120
_MAX_CLASSES_WITH_COUNTS = 30


def figure(traces: Sequence[Trace], x: Axis, y: Axis, **layout: object) -> Figure:
    """Return a figure. Each axis is given as its title, or as a dict of settings."""
    for name, axis in (("xaxis", x), ("yaxis", y)):
        settings = {"title": axis} if isinstance(axis, str) else dict(axis)
        layout[name] = settings | {"title": {"text": label(settings.get("title", ""))}}
    return {"data": list(traces), "layout": layout}


def line(
    x: Sequence[object], y: Sequence[object], name: str, colour: str, **style: object
) -> Trace:
    return {
        "x": list(x),
        "y": list(y),
        "name": label(name),
        "mode": "lines+markers" if len(x) <= 30 else "lines",
        "line": {"color": colour, "width": 2, **style},
        "marker": {"size": 5},
    }


def guide(x: Sequence[object], y: Sequence[object], name: str) -> Trace:
    """Return a dotted reference line, on which a perfect model would lie."""
    return line(x, y, name, GREY, dash="dot", width=1) | {"mode": "lines", "hoverinfo": "skip"}


def dots(
    x: Sequence[object], y: Sequence[object], name: str, texts: Sequence[str], **marker: object
) -> Trace:
    return {
        "x": list(x),
        "y": list(y),
        "name": label(name),
        "mode": "markers",
        "text": list(map(label, texts)),
        "hovertemplate": "%{text}<br>%{x}, %{y:.4g}<extra></extra>",
        "marker": {"color": BLUE, "size": 8, **marker},
    }


def label(text: object, longest: int = 200) -> str:
    """Shorten and escape text. Plotly interprets HTML tags, including links, in any label."""
    plain = printable(str(text))
    return html.escape(plain if len(plain) <= longest else plain[: longest - 1] + "…", quote=False)


def learning_curves(run: RunView) -> list[Figure]:
    """With folds, each has a colour, and its training loss is dotted."""
    ring = {"symbol": "circle-open", "size": 14, "line": {"width": 2}}
    axis, figures = _epoch_axis(max(map(len, run.histories))), []
    for name in dict.fromkeys([run.result.metric, "loss"]):
        traces = []
        for rows, best, colour in zip(run.histories, run.best_epochs, cycle(PALETTE), strict=False):
            epochs, fold = [row["epoch"] for row in rows], rows[0].get("fold")
            values = [row["validation"].get(name) for row in rows]
            group = {"legendgroup": fold, "showlegend": False} if fold else {}
            own = line(epochs, values, f"fold {fold}" if fold else "validation", colour)
            traces.append(own | group | {"showlegend": True})
            if name == "loss":
                losses = [row["train"]["loss"] for row in rows]
                dotted = line(epochs, losses, "training", colour, dash="dot", width=1)
                dotted |= group | {"mode": "lines"}
                traces.append(dotted if fold else line(epochs, losses, "training", ORANGE))
            if best in epochs:
                value = values[epochs.index(best)]
                mark = dots([best], [value], "best epoch", ["best"], color=colour, **ring)
                traces.append(mark | group)
        figures.append(figure(traces, axis, name, **_stage_marks(run.histories[0])))
    return figures


def overlaid_curves(runs: Mapping[str, RunView]) -> list[Figure]:
    """A run with folds has a line for each, in its one colour."""
    metrics = dict.fromkeys(run.result.metric for run in runs.values() if run.history)
    curves = dict.fromkeys([*(("validation", m) for m in (*metrics, "loss")), ("train", "loss")])
    lengths = (len(history) for run in runs.values() for history in run.histories)
    axis, figures = _epoch_axis(max(lengths, default=0)), []
    for split, metric in curves:
        traces = []
        for (name, run), colour in zip(runs.items(), cycle(PALETTE), strict=False):
            if split == "validation" and run.trained_on_validation:
                continue
            for number, history in enumerate(run.histories):
                rows = [row for row in history if metric in row[split]]
                values = [row[split][metric] for row in rows]
                trace = line([row["epoch"] for row in rows], values, name, colour)
                traces.append(trace | {"legendgroup": label(name), "showlegend": not number})
        if traces:
            figures.append(figure(traces, axis, f"{split} {metric}", showlegend=True))
    return figures


def time_spent(run: RunView) -> Figure:
    seconds = [run.result.time.get(phase, 0) for phase in PHASES]
    bars: Trace = {"type": "bar", "orientation": "h", "x": seconds, "y": list(PHASES.values())}
    bars |= {"marker": {"color": BLUE}, "hovertemplate": "%{y}: %{x:.1f} s<extra></extra>"}
    return figure([bars], "seconds", {"autorange": "reversed"}, height=250)


def _epoch_axis(epochs: int) -> JsonObject:
    return {"title": "epoch", **({"dtick": 1} if epochs <= 12 else {})}


def _stage_marks(rows: list[JsonObject]) -> JsonObject:
    shapes, notes = [], []
    for name, members in groupby(rows, key=lambda row: row.get("stage")):
        if name:
            start = next(members)["epoch"] - 0.5
            place = {"yref": "paper", "showarrow": False, "xanchor": "left", "yanchor": "bottom"}
            notes.append({"text": label(f"stage: {name}"), "x": start, "y": 1, **place})
            edge = {"type": "line", "x0": start, "x1": start, "yref": "paper", "y0": 0, "y1": 1}
            shapes.append(edge | {"line": {"color": GREY, "width": 1, "dash": "dash"}})
    return {"shapes": shapes, "annotations": notes}


def confusion_matrix(analysis: JsonObject) -> Figure:
    """Draw errors in a colour of their own, since the diagonal would otherwise hide them."""
    rows = class_scores(analysis)
    occurring = [i for i, row in enumerate(rows) if row.examples or row.predicted]
    errors = [row.examples + row.predicted - 2 * row.correct for row in rows]
    worst = sorted(occurring, key=lambda i: -errors[i])
    places = {index: place for place, index in enumerate(sorted(worst[:MAX_CLASSES]))}
    count, traces = len(places), []
    for is_correct, colour in ((True, "57,135,229"), (False, "224,69,91")):
        shares, counts, texts = (np.full((count, count), fill, object) for fill in (None, "", None))
        for truth, guess, examples in analysis["confusion"]:
            if (truth == guess) == is_correct and truth in places and guess in places:
                cell = places[truth], places[guess]
                shares[cell], counts[cell] = examples / rows[truth].examples, f"{examples:,}"
                texts[cell] = f"{label(rows[truth].name)} → {label(rows[guess].name)}: {examples:,}"
        scale = [[0, f"rgba({colour},{0.15 if is_correct else 0.4})"], [1, f"rgba({colour},1)"]]
        trace: Trace = {"type": "heatmap", "z": shares.tolist(), "xgap": 1, "ygap": 1}
        trace |= {"zmin": 0, "zmax": 1 if is_correct else 0.5, "colorscale": scale}
        trace |= {"showscale": False, "hoverongaps": False, "hovertext": texts.tolist()}
        trace["hovertemplate"] = "%{hovertext} (%{z:.0%})<extra></extra>"
        if count <= _MAX_CLASSES_WITH_COUNTS:
            trace |= {"text": counts.tolist(), "texttemplate": "%{text}"}
        traces.append(trace)
    names = [label(rows[index].name, 26) for index in places]
    cell_side = 11 if count > 60 else min(max(440 // count, 20 if count <= 30 else 14), 90)
    margin = 50 + 6 * max(min(len(rows[index].name), 26) for index in places)
    axis = {"tickvals": list(range(count)), "ticktext": names, "constrain": "domain"}
    axis |= {"tickfont": {"size": 10 if count > 30 else 12}, "showgrid": count > 30}
    is_upright = count > 12 or margin > cell_side + 50
    side = cell_side * count + margin + 20
    angle = -90 if is_upright else 0
    return figure(
        traces,
        axis | {"title": "predicted", "tickangle": angle, "range": [-0.5, count - 0.5]},
        axis | {"title": "truth", "range": [count - 0.5, -0.5]},
        width=side,
        height=side if is_upright else cell_side * count + 80,
    )


def calibration(analysis: JsonObject) -> Figure:
    bins = analysis["calibration"]
    confidence, accuracy = ([b[key] for b in bins] for key in ("confidence", "accuracy"))
    most = max(b["examples"] for b in bins)
    sizes = [6 + 20 * (b["examples"] / most) ** 0.5 for b in bins]
    texts = [f"{b['examples']:,} examples" for b in bins]
    points = dots(confidence, accuracy, "the model (larger dots: more examples)", texts, size=sizes)
    axis = {"range": [-0.03, 1.06], "tickformat": ".0%"}
    traces = [guide([0, 1], [0, 1], "calibrated"), points]
    return figure(traces, axis | {"title": "confidence"}, axis | {"title": "accuracy"})


def calibration_error(analysis: JsonObject) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    bins = analysis["calibration"]
    gaps = sum(b["examples"] * abs(b["confidence"] - b["accuracy"]) for b in bins)
    return float(gaps / sum(b["examples"] for b in bins))


def residuals(analysis: JsonObject) -> list[Figure]:
    if not analysis["points"]:
        return []
    ids, truth, predicted = zip(*analysis["points"], strict=True)
    errors = [guess - true for true, guess in zip(truth, predicted, strict=True)]
    span, style = [min(truth), max(truth)], {"size": 5, "opacity": 0.45}
    against = [dots(truth, predicted, "examples", ids, **style), guide(span, span, "exact")]
    by_size = [dots(predicted, errors, "examples", ids, **style)]
    by_size.append(guide([min(predicted), max(predicted)], [0, 0], "exact"))
    spread = {"type": "histogram", "x": errors, "nbinsx": 50, "marker": {"color": BLUE}}
    return [
        figure(against, "truth", "predicted", showlegend=False),
        figure(by_size, "predicted", "predicted minus truth", showlegend=False),
        figure([spread], "predicted minus truth", "examples"),
    ]


def forecasts(analysis: JsonObject) -> list[Figure]:
    if not analysis["stretch"]:
        return []
    ids, *columns = zip(*analysis["stretch"], strict=True)
    steps, places, figures = len(analysis["error_by_step"]), range(len(ids)), list[Figure]()
    ticks = places[:: max(len(ids) // 6, 1)]
    axis = {"tickvals": list(ticks), "ticktext": [label(ids[tick], 24) for tick in ticks]}
    bands = list(zip(*analysis.get("bands", ()), strict=True))
    # The first and the last step ahead, which are one figure if there is only one step.
    for step, (truth, predicted) in {steps: columns[2:], 1: columns[:2]}.items():
        traces = [line(places, truth, "truth", BLUE, width=1.3)]
        traces.append(line(places, predicted, "forecast", ORANGE, width=1.6))
        hover = {"text": list(map(label, ids)), "hovertemplate": "%{text}: %{y:.5g}"}
        title = "1 step ahead" if step == 1 else f"{step} steps ahead"
        band = _band(places, *(bands[:2] if step == 1 else bands[2:])) if bands else []
        figures.insert(0, figure([*band, *(trace | hover for trace in traces)], axis, title))
    if steps > 1:
        errors = line(range(1, steps + 1), analysis["error_by_step"], "error", BLUE)
        figures.append(figure([errors], "steps ahead", "mean absolute error"))
    return figures


def _band(x: Sequence[object], low: Sequence[float], high: Sequence[float]) -> list[Trace]:
    name, plain = "lowest to highest quantile", {"mode": "lines", "hoverinfo": "skip"}
    return [
        line(x, low, name, ORANGE, width=0) | plain | {"showlegend": False},
        line(x, high, name, ORANGE, width=0)
        | plain
        | {"fill": "tonexty", "fillcolor": _FAINT_ORANGE},
    ]
