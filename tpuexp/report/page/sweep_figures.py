"""Figures of what a sweep learned."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tpuexp.report.advice import ordered, place_of
from tpuexp.report.formatting import score, setting, short_keys
from tpuexp.report.page.figure import (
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
from tpuexp.report.views import StudyFacts
from tpuexp.runs.result import TrialRecord
from tpuexp.search.space import Choices, Interval

FEWEST_FOR_IMPORTANCES = 6
_MOST_LINES = 300
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"color": BLUE},
    "pruned": {"color": GREY, "symbol": "circle-open", "line": {"width": 1.5}},
    "diverged": {"color": RED, "symbol": "x"},
    "infeasible": {"color": GREY, "symbol": "square-open"},
    "failed": {"color": RED, "symbol": "square-open"},
}


def progress(study: StudyFacts) -> Figure:
    complete = sorted(study.ranked, key=lambda trial: trial.ended)
    best = accumulate((t.measures[study.metric] for t in complete), max if study.sign > 0 else min)
    steps = line([t.ended for t in complete], list(best), "best so far", GREEN, shape="hv")
    traces, layout = _by_state(study, study.trials, lambda trial: trial.ended)
    return figure([steps | {"mode": "lines"}, *traces], "seconds", study.metric, **layout)


def importances(study: StudyFacts) -> Figure | None:
    """How much of the trials' order a forest explains by each key.

    Of ranks, or one ruined trial would decide it. Optuna's default, PED-ANOVA, compares the few
    best with the rest, which in a sweep of twenty is mostly chance.
    """
    trials = [t for t in study.trials if t.state == "diverged" or study.metric in t.measures]
    scores = [study.sign * t.measures.get(study.metric, -study.sign * math.inf) for t in trials]
    if len(study.space) < 2 or len(trials) < FEWEST_FOR_IMPORTANCES or len(set(scores)) < 2:
        return None
    from scipy.stats import rankdata
    from sklearn.ensemble import ExtraTreesRegressor

    places = [
        [
            place_of(t.params[k], domain) if k in t.params else -1
            for k, domain in study.space.items()
        ]
        for t in trials
    ]
    forest = ExtraTreesRegressor(100, random_state=0).fit(places, rankdata(scores))
    found = zip(study.space, forest.feature_importances_, strict=True)
    shares = dict(sorted(found, key=lambda pair: -pair[1]))
    names = short_keys(list(study.space))
    bars: Trace = {"type": "bar", "orientation": "h", "marker": {"color": BLUE}}
    bars |= {"x": list(map(float, shares.values())), "y": [label(names[key]) for key in shares]}
    bars["hovertemplate"] = "%{y}: %{x:.0%}<extra></extra>"
    x = {"title": "importance", "tickformat": ".0%"}
    return figure([bars], x, {"autorange": "reversed", "type": "category"})


def slices(study: StudyFacts) -> list[Figure]:
    figures = []
    for key, name in short_keys(list(study.space)).items():
        domain, axis = study.space[key], dict[str, Any](title=name)
        if isinstance(domain, Choices):
            ticks = list(enumerate(ordered(domain)))[:: math.ceil(len(domain.values) / 12)]
            axis |= {"tickvals": [n for n, _ in ticks], "ticktext": [_tick(v) for _, v in ticks]}
            axis["range"] = [-0.5, len(domain.values) - 0.5]
        elif domain.scale == "log":
            axis |= {"type": "log", "exponentformat": "power"}
            decades = math.log10(domain.high / domain.low)
            axis |= {"dtick": math.ceil(decades / 4)} if decades > 1.5 else {}

        def x_of(trial: TrialRecord, key: str = key) -> Any:
            own, value = study.space[key], trial.params[key]
            return ordered(own).index(value) if isinstance(own, Choices) else value

        traces, layout = _by_state(study, [t for t in study.trials if key in t.params], x_of)
        figures.append(figure(traces, axis, study.metric, **layout))
    return figures


def parallel_coordinates(study: StudyFacts) -> Figure | None:
    """Of plain lines: Plotly's own needs WebGL, which many a remote desktop lacks."""
    ranked = study.ranked[:_MOST_LINES]
    if not study.space or len(ranked) < 2:
        return None
    scores = [trial.measures[study.metric] for trial in ranked]
    span = (
        Interval(min(scores), max(scores)) if min(scores) < max(scores) else Choices((scores[0],))
    )
    axes, traces, notes = {**study.space, study.metric: span}, [], []
    for rank, trial in reversed(list(enumerate(ranked))):
        values = trial.params | {study.metric: scores[rank]}
        places = [
            place_of(values[k], domain) if k in values else None for k, domain in axes.items()
        ]
        strength = 0.75 * (1 - rank / len(ranked)) ** 2 + 0.12
        colour = f"rgba(57,135,229,{strength:.2f})" if rank else GREEN
        trace = line(range(len(axes)), places, "", colour, width=1.4 if rank else 3)
        text = f"trial {trial.number}: {score(scores[rank])}"
        traces.append(
            trace | {"mode": "lines", "hoverinfo": "text", "text": text, "connectgaps": True}
        )
    for position, domain in enumerate(axes.values()):
        ticks = ordered(domain) if isinstance(domain, Choices) else [domain.low, domain.high]
        for tick in ticks[:: math.ceil(len(ticks) / 10)]:
            is_last = position == len(axes) - 1
            text, y = score(tick) if is_last else _tick(tick), place_of(tick, domain)
            side = {"showarrow": False, "yshift": -10 if y == 0 else 10}
            notes.append({"text": text, "x": position, "y": y, **side})
    names = [*short_keys(list(study.space)).values(), study.metric]
    x = {"tickvals": list(range(len(axes))), "ticktext": [label(name, 28) for name in names]}
    x |= {"range": [-0.3, len(axes) - 0.7], "gridwidth": 2}
    y_axis = {"visible": False, "range": [-0.1, 1.1]}
    return figure(traces, x, y_axis, showlegend=False, annotations=notes)


def pareto_fronts(study: StudyFacts) -> list[Figure]:
    """The first goal against each other one."""
    figures, first = [], study.metric
    for other in list(study.goals)[1:] if study.ranked else ():
        front = sorted(study.front, key=lambda trial: trial.measures[other])
        rest = [trial for trial in study.ranked if trial not in front]
        traces = [
            dots(
                [trial.measures[other] for trial in trials],
                [trial.measures[first] for trial in trials],
                name,
                [f"trial {trial.number}" for trial in trials],
                color=colour,
            )
            for trials, name, colour in ((rest, "beaten", GREY), (front, "on the front", GREEN))
        ]
        if len(study.goals) == 2:
            traces[1] |= {"mode": "lines+markers", "line": {"color": GREEN}}
        figures.append(figure(traces, other, first, showlegend=True))
    return figures


def _tick(value: Any) -> str:
    """Paths and presets differ at their ends."""
    text = setting(value)
    return label(text if len(text) <= 22 else f"…{text[-21:]}")


def _by_state(
    study: StudyFacts, trials: list[TrialRecord], x_of: Callable[[TrialRecord], Any]
) -> tuple[list[Trace], dict[str, Any]]:
    """Trials with no score lie along the plot's edge, on an axis of their own."""
    traces = []
    for state, marker in _MARKS.items():
        for is_scored in (True, False):
            own = [t for t in trials if (t.state, study.metric in t.measures) == (state, is_scored)]
            if own:
                texts = [f"trial {trial.number}, {state}" for trial in own]
                values = [trial.measures.get(study.metric, 0) for trial in own]
                trace = dots(list(map(x_of, own)), values, state, texts, **marker)
                traces.append(
                    trace
                    | (
                        {}
                        if is_scored
                        else {"yaxis": "y2", "hovertemplate": "%{text}<extra></extra>"}
                    )
                )
    edge = {"overlaying": "y", "visible": False, "fixedrange": True, "range": [-0.02, 1]}
    return traces, {"yaxis2": edge, "showlegend": True}
