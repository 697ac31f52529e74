"""The figures of a sweep's trials."""

import math
from collections.abc import Callable
from itertools import accumulate

from tpuexp.report.advice import ordered_values, relative_position
from tpuexp.report.formatting import format_number, format_param, short_keys
from tpuexp.report.page.figures import (
    BLUE,
    GREEN,
    GREY,
    RED,
    Figure,
    Trace,
    dots,
    figure,
    label,
    line,
)
from tpuexp.report.views import StudyView
from tpuexp.runs.result import TrialRecord
from tpuexp.search.space import Choices, Interval
from tpuexp.typing import JsonObject

_MAX_COMPARED_TRIALS = 15
MIN_TRIALS_FOR_IMPORTANCES = 6
_MAX_LINES = 300
_MARKERS: dict[str, JsonObject] = {
    "complete": {"color": BLUE},
    "pruned": {"color": GREY, "symbol": "circle-open", "line": {"width": 1.5}},
    "diverged": {"color": RED, "symbol": "x"},
    "infeasible": {"color": GREY, "symbol": "square-open"},
    "failed": {"color": RED, "symbol": "square-open"},
}


def progress(study: StudyView) -> Figure:
    complete = sorted(study.ranked, key=lambda trial: trial.ended)
    best = accumulate((t.measures[study.metric] for t in complete), max if study.sign > 0 else min)
    steps = line([t.ended for t in complete], list(best), "best so far", GREEN, shape="hv")
    traces, layout = _scatter_by_state(study, study.trials, lambda trial: trial.ended)
    return figure([steps | {"mode": "lines"}, *traces], "seconds", study.metric, **layout)


def spreads(study: StudyView) -> Figure | None:
    """Show the best trials' scores with their spread over the folds or the seeds."""
    metric = study.metric
    trials = [trial for trial in study.ranked[:_MAX_COMPARED_TRIALS] if metric in trial.deviations]
    if len(trials) < 2:
        return None
    names = [f"{trial.params.get('model', '')} trial {trial.number}".strip() for trial in trials]
    colours = [GREEN, *(BLUE if trial.number in study.near_best else GREY for trial in trials[1:])]
    places = list(range(len(trials)))
    scores = dots(
        [t.measures[metric] for t in trials], places, metric, names, color=colours, size=11
    )
    traces = [scores]
    if trials[0].folds:
        values, rows = zip(*((v, n) for n, t in enumerate(trials) for v in t.folds), strict=True)
        style = {"color": [colours[row] for row in rows], "size": 5, "opacity": 0.6}
        traces.insert(0, dots(values, rows, "folds", [names[row] for row in rows], **style))
    else:
        scores["error_x"] = {"array": [t.deviations[metric] for t in trials], "color": GREY}
    hover = {"hovertemplate": "%{text}: %{x:.4g}<extra></extra>"}
    y = {"tickvals": places, "ticktext": [label(n, 32) for n in names], "autorange": "reversed"}
    return figure([trace | hover for trace in traces], metric, y, showlegend=False)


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
