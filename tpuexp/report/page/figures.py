"""Builds Plotly figures as plain dicts, because Plotly's classes are slow to import and use."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, cycle, groupby

import numpy as np

from tpuexp.report.advice import ordered_values, relative_position
from tpuexp.report.formatting import PHASES, format_number, format_param, printable, short_keys
from tpuexp.report.views import RunView, StudyView, class_scores
from tpuexp.runs.result import TrialRecord
from tpuexp.search.space import Choices, Interval
from tpuexp.typing import JsonObject

Figure = dict[str, object]
Trace = dict[str, object]
Axis = str | Mapping[str, object]

# Each is legible on white and on near-black, and they differ under the common colour blindnesses.
BLUE, ORANGE, GREEN, RED, GREY = "#3987e5", "#e8890c", "#1baf7a", "#e0455b", "#8b93a1"
PALETTE = (BLUE, ORANGE, GREEN, "#b06fe0", RED, "#22b3c7", "#b5a012", GREY)
MAX_CLASSES = 120
_MAX_CLASSES_WITH_COUNTS = 30
MIN_TRIALS_FOR_IMPORTANCES = 6
_MAX_LINES = 300
_MARKERS: dict[str, JsonObject] = {
    "complete": {"color": BLUE},
    "pruned": {"color": GREY, "symbol": "circle-open", "line": {"width": 1.5}},
    "diverged": {"color": RED, "symbol": "x"},
    "infeasible": {"color": GREY, "symbol": "square-open"},
    "failed": {"color": RED, "symbol": "square-open"},
}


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
    # The first and the last step ahead, which are one figure if there is only one step.
    for step, (truth, predicted) in {steps: columns[2:], 1: columns[:2]}.items():
        traces = [line(places, truth, "truth", BLUE, width=1.3)]
        traces.append(line(places, predicted, "forecast", ORANGE, width=1.6))
        hover = {"text": list(map(label, ids)), "hovertemplate": "%{text}: %{y:.5g}"}
        title = "1 step ahead" if step == 1 else f"{step} steps ahead"
        figures.insert(0, figure([trace | hover for trace in traces], axis, title))
    if steps > 1:
        errors = line(range(1, steps + 1), analysis["error_by_step"], "error", BLUE)
        figures.append(figure([errors], "steps ahead", "mean absolute error"))
    return figures


def progress(study: StudyView) -> Figure:
    complete = sorted(study.ranked, key=lambda trial: trial.ended)
    best = accumulate((t.measures[study.metric] for t in complete), max if study.sign > 0 else min)
    steps = line([t.ended for t in complete], list(best), "best so far", GREEN, shape="hv")
    traces, layout = _scatter_by_state(study, study.trials, lambda trial: trial.ended)
    return figure([steps | {"mode": "lines"}, *traces], "seconds", study.metric, **layout)


def importances(study: StudyView) -> Figure | None:
    """Show how much each key explains of the trials' ranks, according to a random forest.

    With raw scores, one very bad trial would decide the result. Optuna's default, PED-ANOVA,
    compares the best few with the rest, which in a sweep of twenty is mostly noise.
    """
    trials = [t for t in study.trials if t.state == "diverged" or study.metric in t.measures]
    scores = [study.sign * t.measures.get(study.metric, -study.sign * math.inf) for t in trials]
    if len(study.space) < 2 or len(trials) < MIN_TRIALS_FOR_IMPORTANCES or len(set(scores)) < 2:
        return None
    from scipy.stats import rankdata
    from sklearn.ensemble import ExtraTreesRegressor

    # -1 stands for a conditional key that the trial did not have.
    places = [[-1 if p is None else p for p in _positions(t.params, study.space)] for t in trials]
    forest = ExtraTreesRegressor(100, random_state=0).fit(places, rankdata(scores))
    found = zip(short_keys(study.space).values(), forest.feature_importances_, strict=True)
    shares = dict(sorted(found, key=lambda pair: -pair[1]))
    bars: Trace = {"type": "bar", "orientation": "h", "marker": {"color": BLUE}}
    bars |= {"x": list(map(float, shares.values())), "y": list(map(label, shares))}
    bars["hovertemplate"] = "%{y}: %{x:.0%}<extra></extra>"
    x = {"title": "importance", "tickformat": ".0%"}
    return figure([bars], x, {"autorange": "reversed", "type": "category"})


def slices(study: StudyView) -> list[Figure]:
    figures = []
    for key, name in short_keys(study.space).items():
        domain, axis = study.space[key], JsonObject(title=name)
        if isinstance(domain, Choices):
            ticks = list(enumerate(ordered_values(domain)))[:: math.ceil(len(domain.values) / 12)]
            axis |= {"tickvals": [n for n, _ in ticks], "ticktext": [_tick(v) for _, v in ticks]}
            axis["range"] = [-0.5, len(domain.values) - 0.5]
        elif domain.scale == "log":
            axis |= {"type": "log", "exponentformat": "power"}
            decades = math.log10(domain.high / domain.low)
            if decades > 1.5:
                axis["dtick"] = math.ceil(decades / 4)

        def x_of(trial: TrialRecord, key: str = key) -> object:
            own, value = study.space[key], trial.params[key]
            return ordered_values(own).index(value) if isinstance(own, Choices) else value

        trials = [trial for trial in study.trials if key in trial.params]
        traces, layout = _scatter_by_state(study, trials, x_of)
        figures.append(figure(traces, axis, study.metric, **layout))
    return figures


def parallel_coordinates(study: StudyView) -> Figure | None:
    """Draw it with plain lines: Plotly's own needs WebGL, which remote desktops often lack."""
    ranked = study.ranked[:_MAX_LINES]
    if not study.space or len(ranked) < 2:
        return None
    scores = [trial.measures[study.metric] for trial in ranked]
    low, high = min(scores), max(scores)
    span = Interval(low, high) if low < high else Choices((low,))
    axes, traces, notes = {**study.space, study.metric: span}, [], []
    for rank, trial in reversed(list(enumerate(ranked))):
        values = trial.params | {study.metric: scores[rank]}
        places = _positions(values, axes)
        strength = 0.75 * (1 - rank / len(ranked)) ** 2 + 0.12
        colour = f"rgba(57,135,229,{strength:.2f})" if rank else GREEN
        trace = line(range(len(axes)), places, "", colour, width=1.4 if rank else 3)
        text = f"trial {trial.number}: {format_number(scores[rank])}"
        trace |= {"mode": "lines", "hoverinfo": "text", "text": text, "connectgaps": True}
        traces.append(trace)
    for position, domain in enumerate(axes.values()):
        ticks = ordered_values(domain) if isinstance(domain, Choices) else [domain.low, domain.high]
        for tick in ticks[:: math.ceil(len(ticks) / 10)]:
            is_last = position == len(axes) - 1
            text = format_number(tick) if is_last else _tick(tick)
            y = relative_position(tick, domain)
            side = {"showarrow": False, "yshift": -10 if y == 0 else 10}
            notes.append({"text": text, "x": position, "y": y, **side})
    names = [*short_keys(study.space).values(), study.metric]
    x = {"tickvals": list(range(len(axes))), "ticktext": [label(name, 28) for name in names]}
    x |= {"range": [-0.3, len(axes) - 0.7], "gridwidth": 2}
    y_axis = {"visible": False, "range": [-0.1, 1.1]}
    return figure(traces, x, y_axis, showlegend=False, annotations=notes)


def pareto_fronts(study: StudyView) -> list[Figure]:
    """Plot the first goal against each of the others."""
    if not study.ranked:
        return []
    figures, (first, *others) = [], study.goals
    for other in others:
        front = sorted(study.pareto_front, key=lambda trial: trial.measures[other])
        rest = [trial for trial in study.ranked if trial not in front]
        traces = [
            dots(
                [trial.measures[other] for trial in trials],
                [trial.measures[first] for trial in trials],
                name,
                [f"trial {trial.number}" for trial in trials],
                color=colour,
            )
            for trials, name, colour in ((rest, "dominated", GREY), (front, "on the front", GREEN))
        ]
        if len(study.goals) == 2:
            traces[1] |= {"mode": "lines+markers", "line": {"color": GREEN}}
        figures.append(figure(traces, other, first, showlegend=True))
    return figures


def _positions(values: JsonObject, axes: dict[str, Interval | Choices]) -> list[float | None]:
    return [relative_position(values[key], axes[key]) if key in values else None for key in axes]


def _tick(value: object) -> str:
    """Keep the end of a long value, which is where paths and preset names differ."""
    text = format_param(value)
    return label(text if len(text) <= 22 else f"…{text[-21:]}")


def _scatter_by_state(
    study: StudyView, trials: list[TrialRecord], x_of: Callable[[TrialRecord], object]
) -> tuple[list[Trace], JsonObject]:
    """Return traces and a layout. Trials with no score lie along the bottom, on a hidden axis."""
    traces = []
    for state, marker in _MARKERS.items():
        for is_scored in (True, False):
            own = [t for t in trials if (t.state, study.metric in t.measures) == (state, is_scored)]
            if not own:
                continue
            texts = [f"trial {trial.number}, {state}" for trial in own]
            values = [trial.measures.get(study.metric, 0) for trial in own]
            trace = dots(list(map(x_of, own)), values, state, texts, **marker)
            if not is_scored:
                trace |= {"yaxis": "y2", "hovertemplate": "%{text}<extra></extra>"}
            traces.append(trace)
    edge = {"overlaying": "y", "visible": False, "fixedrange": True, "range": [-0.02, 1]}
    return traces, {"yaxis2": edge, "showlegend": True}
