"""Plotly figures as plain data, since its Python objects take long to import and to build."""

import html
from collections.abc import Sequence
from typing import Any

from tpuexp.report.formatting import printable

Figure = dict[str, Any]
Trace = dict[str, Any]

# Each is legible on white and on near-black, and they differ under the common colour blindnesses.
BLUE, ORANGE, GREEN, RED, GREY = "#3987e5", "#e8890c", "#1baf7a", "#e0455b", "#8b93a1"
PALETTE = (BLUE, ORANGE, GREEN, "#b06fe0", RED, "#22b3c7", "#b5a012", GREY)


def figure(traces: Sequence[Trace], x: Any, y: Any, **layout: Any) -> Figure:
    """An axis is its title, or its settings."""

    def axis(given: Any) -> dict[str, Any]:
        settings = dict(given) if isinstance(given, dict) else {"title": given}
        return settings | {"title": {"text": label(settings.get("title", ""))}}

    return {"data": list(traces), "layout": {"xaxis": axis(x), "yaxis": axis(y), **layout}}


def line(x: Sequence[Any], y: Sequence[Any], name: str, colour: str, **style: Any) -> Trace:
    return {
        "x": list(x),
        "y": list(y),
        "name": label(name),
        "mode": "lines+markers" if len(x) <= 30 else "lines",
        "line": {"color": colour, "width": 2, **style},
        "marker": {"size": 5},
    }


def guide(x: Sequence[Any], y: Sequence[Any], name: str) -> Trace:
    """Where a perfect model would lie."""
    return line(x, y, name, GREY, dash="dot", width=1) | {"mode": "lines", "hoverinfo": "skip"}


def dots(
    x: Sequence[Any], y: Sequence[Any], name: str, texts: Sequence[str], **marker: Any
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


def label(text: Any, longest: int = 200) -> str:
    """Plotly reads tags, links among them, in any text that it draws."""
    plain = printable(str(text))
    return html.escape(plain if len(plain) <= longest else plain[: longest - 1] + "…", quote=False)
