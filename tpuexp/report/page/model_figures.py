"""The figures of what a model relies on, and of how well it ranks each class."""

from itertools import cycle

from tpuexp.report.page.figures import (
    BLUE,
    GREY,
    PALETTE,
    Figure,
    Trace,
    dots,
    figure,
    guide,
    label,
    line,
)
from tpuexp.report.views import class_scores
from tpuexp.typing import JsonObject

MAX_COLUMNS = 20
_MISSING = "(missing)"


def importance(explanation: JsonObject) -> Figure:
    names = list(explanation["importance"])[:MAX_COLUMNS]
    spread = {"array": [explanation["std"][name] for name in names], "color": GREY}
    bars: Trace = {"type": "bar", "orientation": "h", "marker": {"color": BLUE}, "error_x": spread}
    # By position, since two long names may be cut to the same text.
    bars |= {"x": [explanation["importance"][n] for n in names], "y": list(range(len(names)))}
    bars |= {"hovertext": list(map(label, names))}
    bars["hovertemplate"] = "%{hovertext}: %{x:.3g}<extra></extra>"
    x = {"title": f"how much worse {explanation['metric']} gets", "zeroline": True}
    y = {"tickvals": bars["y"], "ticktext": [label(name, 32) for name in names]}
    y |= {"autorange": "reversed", "showgrid": False}
    return figure([bars], x, y, height=max(90 + 24 * len(names), 210))


def dependence(explanation: JsonObject) -> list[Figure]:
    """All figures share one range, so that a column with little effect looks flat."""
    curves = explanation["dependence"]
    lines = [(name, y) for curve in curves.values() for name, y in curve["predictions"].items()]
    if not lines:
        return []
    colours = dict(zip(dict(lines), cycle(PALETTE), strict=False))
    low, high = min(min(y) for _, y in lines), max(max(y) for _, y in lines)
    margin = 0.06 * (high - low) or 0.5
    title = lines[0][0].replace("probability_", "probability of ", 1)
    y_axis = {"title": title if len(colours) == 1 else "probability"}
    y_axis |= {"range": [low - margin, high + margin]}
    figures = []
    for column, curve in curves.items():
        draw = _ordered if curve["type"] in ("number", "date") else _categories
        traces, x_axis = draw(curve, colours)
        legend = {"showlegend": len(colours) > 1, "height": 290 if len(colours) == 1 else 350}
        figures.append(figure(traces, x_axis | {"title": column}, y_axis, **legend))
    return figures


def _ordered(curve: JsonObject, colours: dict[str, str]) -> tuple[list[Trace], JsonObject]:
    """Draw a line over the known values, and a dotted one at the level of a missing value."""
    known = [value for value in curve["values"] if value is not None]
    traces = []
    for name, means in curve["predictions"].items():
        traces.append(line(known, means[: len(known)], _short(name), colours[name]))
        if len(means) > len(known):
            level = line(known, means[-1:] * len(known), _MISSING, colours[name], dash="dot")
            traces.append(level | {"mode": "lines", "showlegend": False})
    return traces, {"type": "date"} if curve["type"] == "date" else {}


def _categories(curve: JsonObject, colours: dict[str, str]) -> tuple[list[Trace], JsonObject]:
    first = next(iter(curve["predictions"].values()))
    order = sorted(range(len(first)), key=lambda place: first[place])
    names, places = [curve["values"][i] or _MISSING for i in order], list(range(len(order)))
    traces = [
        dots(places, [means[i] for i in order], _short(name), names, color=colours[name])
        | {"hovertemplate": "%{text}: %{y:.4g}<extra></extra>"}
        for name, means in curve["predictions"].items()
    ]
    axis = {"tickvals": places, "ticktext": [label(name, 18) for name in names]}
    is_crowded = len(names) * max(map(len, names)) > 40
    axis |= {"tickangle": -35 if is_crowded else 0, "ticklabeloverflow": "allow"}
    return traces, axis | {"range": [-0.5, len(places) - 0.5]}


def _short(name: str) -> str:
    return name.removeprefix("probability_")[:30]


def class_curves(analysis: JsonObject) -> list[Figure]:
    """Return the ROC and the precision-recall figure. A ring marks what the model predicts."""
    rows = class_scores(analysis)
    total = sum(row.examples for row in rows)
    roc, precision = [guide([0, 1], [0, 1], "chance")], []
    ring = {"symbol": "circle-open", "size": 12, "line": {"width": 2}}
    for curve, colour in zip(analysis["curves"], cycle(PALETTE), strict=False):
        row, recall = rows[curve["class"]], curve["recall"]
        name, style = row.name[:30], {"mode": "lines"}
        title = f"{name}: AUC {curve['auc']:.3f}"
        roc.append(line(curve["false_positive_rate"], recall, title, colour) | style)
        title = f"{name}: average precision {curve['average_precision']:.3f}"
        precision.append(line(recall, curve["precision"], title, colour) | style)
        false_rate = (row.predicted - row.correct) / (total - row.examples)
        for traces, x, y in ((roc, false_rate, row.recall), (precision, row.recall, row.precision)):
            if row.predicted:
                point = dots([x], [y], name, [f"{name}, as predicted"], color=colour, **ring)
                traces.append(point | {"showlegend": False})
    if len(analysis["curves"]) == 1:
        precision.insert(0, guide([0, 1], curve["precision"][-1:] * 2, "chance"))
    axis = {"range": [-0.02, 1.02]}
    layout = {"showlegend": True, "height": 380}
    axes = (roc, "false positive rate", "true positive rate"), (precision, "recall", "precision")
    return [figure(t, axis | {"title": x}, axis | {"title": y}, **layout) for t, x, y in axes]
