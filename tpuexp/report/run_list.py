"""A list of runs: ranks and sorts it, and prints it as a table or as JSON."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from tpuexp.core.errors import some
from tpuexp.report.formatting import format_exact, format_number, short_keys
from tpuexp.report.run_fields import (
    FIELDS,
    cell,
    data_of,
    date_of,
    model_of,
    name_of,
    one_line,
    value_of,
)
from tpuexp.report.terminal import Terminal
from tpuexp.runs.comparing import Ranking, differing_keys, rankings
from tpuexp.runs.summary import Summary
from tpuexp.typing import JsonObject

_KEYS_SHOWN = 6
_COLUMNS = ("run", "date", "data", "model", "score", "rank", "state", "tags")
_MOVED_IN_TURN = ("tags", "data", "date", "model")
_MARKS = {
    " *": "The validation split was trained on, so the score is too high to rank.",
    " ~": "An ensemble's weights were chosen on the validation split, so it is a little too good.",
}


class RunList:
    """Runs in the order in which they are shown, each with its rank among those that compare."""

    def __init__(self, runs: Iterable[Summary]) -> None:
        self.runs = sorted(runs, key=lambda run: (run.date, run.path), reverse=True)
        self.rankings = rankings(self.runs)
        self._differing = differing_keys(self.runs)
        self._ranking_of = {run.path: own for own in self.rankings for run in own.runs}

    @property
    def unranked(self) -> list[Summary]:
        return [run for run in self.runs if run.path not in self._ranking_of]

    def sort(self, key: str, *, reverse: bool) -> None:
        """Put the newest, the best or else the lowest first. Runs without a value stay last."""
        step = -1 if reverse else 1
        if key == "date":
            self.runs = self.runs[::step]
        elif key == "score":
            self.runs = [run for own in self.rankings for run in own.runs[::step]] + self.unranked
        else:
            lacking = [run for run in self.runs if value_of(run, key) is None]
            having = [run for run in self.runs if value_of(run, key) is not None]
            having.sort(key=lambda run: _numbers_first(value_of(run, key)), reverse=reverse)
            self.runs = having + lacking

    def to_json(self, keys: Sequence[str]) -> list[JsonObject]:
        """`keys` are given beside those that differ."""
        keys = [key for key in (*self._differing, *keys) if key not in FIELDS]

        def row(run: Summary) -> JsonObject:
            ranking = self._ranking_of.get(run.path)
            return {name: read(run) for name, read in FIELDS.items()} | {
                "group": ranking and ranking.name,
                "rank": ranking and ranking.ranks[run.path],
                "trained_on_validation": run.trained_on_validation,
                "trials": run.trials,
                "config": {key: run.config[key] for key in keys if key in run.config},
            }

        return list(map(row, self.runs))

    def show(self, terminal: Terminal, keys: Sequence[str]) -> None:
        """Print the table, with a column for each of `keys` and the first that differ."""
        differing = [key for key in self._differing if key not in keys]
        names = short_keys([*keys, *differing[:_KEYS_SHOWN]])
        header = [*_COLUMNS, *names.values()]
        rows = [[*self._cells(run), *(cell(run, key) for key in names)] for run in self.runs]
        lines = _fitted(header, rows, terminal.width)
        terminal.line(lines[0], "bold")
        terminal.line("\n".join(lines[1:]))
        for note in self._notes(differing[_KEYS_SHOWN:]):
            terminal.paragraph(note, "dim")

    def _cells(self, run: Summary) -> list[str]:
        score = "" if run.score is None else f"{run.metric} {format_number(run.score)}"
        rank = self._rank(run, self._ranking_of.get(run.path))
        texts = [name_of(run.path), date_of(run), data_of(run), model_of(run), score + _mark(run)]
        return [*map(one_line, texts), rank, run.state, one_line(",".join(run.tags))]

    def _rank(self, run: Summary, ranking: Ranking | None) -> str:
        if ranking is None or len(ranking.runs) == 1:
            return ""
        return f"{ranking.name if len(self.rankings) > 1 else ''}{ranking.ranks[run.path]}"

    def _notes(self, hidden_keys: Sequence[str]) -> Iterable[str]:
        if len(self.rankings) > 1:
            yield "Only runs with the same data, split and metric are ranked, under one letter."
        marks = set(map(_mark, self.runs))
        yield from (f"{sign.strip()} {text}" for sign, text in _MARKS.items() if sign in marks)
        if hidden_keys:
            yield f"These differ too, and --show KEY adds one: {some(hidden_keys)}."
        damaged = [run for run in self.runs if run.state == "damaged"]
        yield from (one_line(f"{name_of(run.path)}: {run.reason}") for run in damaged[:5])


def _mark(run: Summary) -> str:
    if run.score is None:
        return ""
    return " *" if run.trained_on_validation else " ~" if run.chosen_on_validation else ""


def _numbers_first(value: object) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, format_exact(value))


def _fitted(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Return the header and each row as text. Cells that do not fit go on a line below their row.

    Rich's own tables take seconds for a thousand rows.
    """
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    kept = list(range(len(header)))
    for moved in (range(len(_COLUMNS), len(header)), *([header.index(n)] for n in _MOVED_IN_TURN)):
        if sum(widths[n] + 2 for n in kept) - 2 > width:
            kept = [n for n in kept if n not in moved]

    def aligned(row: Sequence[str]) -> str:
        return "  ".join(row[n] + " " * (widths[n] - cell_len(row[n])) for n in kept).rstrip()

    def below(row: Sequence[str]) -> str:
        lines: list[str] = []
        for pair in (f"{header[n]}={text}" for n, text in enumerate(row) if text and n not in kept):
            if not lines or cell_len(f"{lines[-1]}  {pair}") > width:
                lines.append("  ")
            lines[-1] += f"  {pair}"
        return "".join(f"\n{line}" for line in lines)

    return [aligned(header), *(aligned(row) + below(row) for row in rows)]
