"""Column names: making them unique, matching them loosely, and quoting them in messages."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from tpuexp import ConfigError

ID_NAME = re.compile(r"(?:^|[\W_])(?i:id|uuid|guid)(?:$|[\W_])|[a-z](?:Id|ID)$")


def unique_names(header: Sequence[str]) -> list[str]:
    """Return a distinct name for each cell: `column_3` if it is empty, `a_2` for a second `a`."""
    names: dict[str, None] = {}
    taken, repeats = set(header), Counter[str]()
    for position, cell in enumerate(header, 1):
        name = stem = cell or f"column_{position}"
        while name in names or (name != cell and name in taken):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return list(names)


def match_columns(names: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """Map each name to the one column that matches it best, ignoring case and spacing if needed.

    A name is left out if no column matches, or if several match equally well.
    """
    known, wanted = list(columns), list(names)
    matches: dict[str, str] = {}
    for normalize in (str, _fold_case, _snake_case, _squeeze):
        candidates: dict[str, set[str]] = {}
        for column in known:
            candidates.setdefault(normalize(column), set()).add(column)
        for name in wanted:
            key = normalize(name)
            if key and len(candidates.get(key, ())) == 1:
                (matches[name],) = candidates[key]
        wanted = [name for name in wanted if name not in matches]
        if not wanted:
            break
    return matches


def resolve_columns(names: str | Sequence[str], columns: Sequence[str], key: str) -> list[str]:
    """Return the columns that the config key names. On a command line, `a,b` may be a list."""
    if isinstance(names, str):
        is_list = "," in names and not match_columns([names], columns)
        names = [name.strip() for name in names.split(",")] if is_list else [names]
    matches = match_columns(names, columns)
    for name in names:
        if name not in matches:
            raise ConfigError.unknown("column", name, columns, key)
    return list(dict.fromkeys(matches[name] for name in names))


def abridge(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names for a message, and count the rest."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def quote(cell: str, limit: int = 60) -> str:
    """Quote a cell for a message, and shorten it if it is long."""
    return repr(cell if len(cell) <= limit else f"{cell[:limit]}...")


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()


def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+", "_", _fold_case(name)).strip("_")


def _squeeze(name: str) -> str:
    """Drop the gaps, so that Passenger Id is PassengerId. But x_1_1 is not x_11."""
    return re.sub(r"(?<!\d)_|_(?!\d)", "", _snake_case(name))
