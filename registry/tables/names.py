"""Finds a column by a name that may be spelt a little differently."""

import re
import unicodedata
from collections.abc import Iterable


def match_column(name: str, columns: Iterable[str]) -> str | None:
    """The column that `name` stands for, or None if none does, or several do equally well."""
    return match_columns([name], columns).get(name)


def match_columns(names: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """As `match_column` for each of `names` that has a match, in linear time."""
    known, wanted = list(columns), list(names)
    matches: dict[str, str] = {}
    for spell in (str, _folded, _plain, _joined):
        by_spelling: dict[str, set[str]] = {}
        for column in known:
            by_spelling.setdefault(spell(column), set()).add(column)
        for name in wanted:
            if spell(name) and len(found := by_spelling.get(spell(name), set())) == 1:
                (matches[name],) = found
        if not (wanted := [name for name in wanted if name not in matches]):
            break
    return matches


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", _folded(name)).strip("_")


def _joined(name: str) -> str:
    """Passenger Id is PassengerId, but x_1_1 is not x_11."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", _plain(name))
