"""Builds Plotly figures as plain dicts, because Plotly's classes are slow to import and use."""

import html
from collections.abc import Mapping, Sequence

from tpuexp.report.formatting import printable

Figure = dict[str, object]
Trace = dict[str, object]
Axis = str | Mapping[str, object]

# Each is legible on white and on near-black, and they differ under the common colour blindnesses.
BLUE, ORANGE, GREEN, RED, GREY = "#3987e5", "#e8890c", "#1baf7a", "#e0455b", "#8b93a1"
PALETTE = (BLUE, ORANGE, GREEN, "#b06fe0", RED, "#22b3c7", "#b5a012", GREY)


def figure(traces: Sequence[Trace], x: Axis, y: Axis, **layout: object) -> Figure:
    """Return a figure. Each axis is given as its title, or as a dict of settings."""

    def axis(given: Axis) -> dict[str, object]:
        settings = {"title": given} if isinstance(given, str) else dict(given)
        return {**settings, "title": {"text": label(settings.get("title", ""))}}

    return {"data": list(traces), "layout": {"xaxis": axis(x), "yaxis": axis(y), **layout}}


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
