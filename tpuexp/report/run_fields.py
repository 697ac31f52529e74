"""The fields of a listed run: their values, their text, and conditions on them."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from tpuexp.config.validation import unknown_key
from tpuexp.core.errors import UserError
from tpuexp.report.formatting import format_exact, printable
from tpuexp.runs.summary import Summary

_LONGEST_VALUE = 40
FIELDS: dict[str, Callable[[Summary], object]] = {
    "path": lambda run: str(run.path),
    "kind": lambda run: run.kind or None,
    "date": lambda run: run.date.astimezone().isoformat(timespec="seconds"),
    "data": lambda run: run.data or None,
    "model": lambda run: run.model or None,
    "metric": lambda run: run.metric or None,
    "score": lambda run: run.score,
    "state": lambda run: run.state,
    "reason": lambda run: run.reason,
    "tags": lambda run: run.tags,
    "command": lambda run: run.start.get("command"),
    "commit": lambda run: run.start.get("commit"),
    "dirty": lambda run: run.start.get("dirty"),
    "user": lambda run: run.start.get("user"),
}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def value_of(run: Summary, key: str) -> object:
    return FIELDS[key](run) if key in FIELDS else run.config.get(key)


def check_keys(keys: Iterable[str], runs: Sequence[Summary]) -> None:
    """Refuse a key that no run has, since a typo would look like an empty result."""
    known = {*FIELDS, *(key for run in runs for key in run.config)}
    for key in keys:
        if key not in known:
            raise unknown_key(key, sorted(known))


@dataclass(frozen=True)
class Condition:
    key: str
    relation: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = re.fullmatch(r"\s*([^=!<>]+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", text, re.DOTALL)
        if not match:
            raise UserError(
                f"Cannot read the condition '{text}'.",
                "Write a key, one of = != < <= > >=, and a value, in quotes: --where 'score>0.9'",
            )
        return cls(*match.groups())

    def holds(self, run: Summary) -> bool:
        value = value_of(run, self.key)
        if self.relation not in _ORDERS:
            items = value if isinstance(value, list) else []
            return any(map(self.equals, [value, *items])) != (self.relation == "!=")
        if self.key == "date" and isinstance(value, str):  # as exact as the wanted date is
            wanted = self.wanted.replace(" ", "T")
            if not re.fullmatch(r"\d{4}(-\d\d(-\d\d(T\d\d(:\d\d){0,2})?)?)?", wanted):
                raise UserError(f"'{self.wanted}' is not a date such as 2026-03-31.")
            return bool(_ORDERS[self.relation](value[: len(wanted)], wanted))
        if self._number is None:
            raise UserError(f"{self.key}{self.relation} needs a number, not '{self.wanted}'.")
        return isinstance(value, int | float) and _ORDERS[self.relation](value, self._number)

    def equals(self, value: object) -> bool:
        if type(value) in (int, float) and self._number is not None:
            return value == self._number
        text = format_exact(value)
        if self.key in ("date", "commit"):  # these are usually given by their beginning
            return text.startswith(self.wanted.replace(" ", "T"))
        if self.key in ("path", "data") and text.endswith(f"/{self.wanted}"):
            return True
        return text == self.wanted or fnmatchcase(text, self.wanted)

    @cached_property
    def _number(self) -> float | None:
        try:
            return float(self.wanted)
        except ValueError:
            return None


def name_of(path: Path) -> str:
    """Return a path from the working directory, if it lies below that."""
    return str(path).removeprefix(os.getcwd() + os.sep)  # noqa: PTH109


def date_of(run: Summary) -> str:
    return f"{run.date.astimezone():%Y-%m-%d %H:%M}"


def data_of(run: Summary) -> str:
    """The folder is kept with a file's name, since many files are named train.csv."""
    name = name_of(Path(run.data)) if run.data.startswith(os.sep) else run.data
    return "/".join(name.split("/")[-2:])


def model_of(run: Summary) -> str:
    if run.kind != "sweep":
        return run.model
    return f"{run.model} (sweep of {sum((run.trials or {}).values())})"


def cell(run: Summary, key: str) -> str:
    if key not in FIELDS and key not in run.config:
        return ""
    value = value_of(run, key)
    if key == "commit":
        return f"{str(value or '')[:10]}{'-dirty' if run.start.get('dirty') else ''}"
    text = one_line(f"{value:.4g}" if isinstance(value, float) else format_exact(value))
    is_long = len(text) > _LONGEST_VALUE and key not in FIELDS
    return f"…{text[1 - _LONGEST_VALUE :]}" if is_long else text


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", r"\n").replace("\t", r"\t")
