"""A model before and after it was compressed or exported."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tpuexp.report.terminal import Terminal
from tpuexp.report.text import score


class Change(NamedTuple):
    title: str
    before: float
    after: float
    spelled: Callable[[Any], str] | None = None
    """How a cost is written. Costs are compared as a ratio, and scores as a difference."""


def milliseconds(count: float) -> str:
    return f"{count:,.0f} ms" if count >= 100 else f"{count:.3g} ms"


def show_changes(terminal: Terminal, titles: tuple[str, str], changes: Sequence[Change]) -> None:
    def row(title: str, before: float, after: float, spelled: Any) -> list[str]:
        if not spelled:
            difference = round(after - before, 4) if abs(before) < 1e3 else after - before
            return [title, score(before), score(after), "+" * (difference > 0) + score(difference)]
        return [title, spelled(before), spelled(after), f"×{after / before:.2g}" if before else ""]

    terminal.table(["", *titles, "change"], [row(*change) for change in changes])
