"""The several ways in which one class may be written."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence

from .vocabulary import Counts

TRUE = ("true", "yes", "y", "t", "1", "on", "ja", "wahr", "oui", "vrai", "sí", "verdadero")
FALSE = ("false", "no", "n", "f", "0", "off", "nein", "falsch", "non", "faux", "falso")


def plain(value: str) -> str:
    """pandas writes 3 as 3.0 once its column has a blank, and macOS é as two characters."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFC", value))


def truth(value: str) -> bool | None:
    word = plain(value).casefold()
    return True if word in TRUE else False if word in FALSE else None


def grouped(counts: Counts, meaning: Callable[[str], Hashable]) -> Counts:
    """Values that mean the same, counted under the commonest of their spellings."""
    groups: dict[Hashable, list[str]] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        groups.setdefault(meaning(value), []).append(value)
    return {values[0]: sum(counts[value] for value in values) for values in groups.values()}


def positions_of(classes: Sequence[object], first: int = 0) -> dict[str, int]:
    """The position of each class, also under the spellings that no other class has."""
    exact = {str(value): position for position, value in enumerate(classes, first)}
    loose = {other: position for value, position in exact.items() for other in _variants(value)}
    return loose | exact


def two_positions(negative: str, positive: str) -> dict[str, int]:
    words: dict[str, int] = {}
    if {truth(negative), truth(positive)} == {False, True}:
        for position, value in enumerate((negative, positive)):
            spellings = TRUE if truth(value) else FALSE
            words |= {other: position for word in spellings for other in _variants(word)}
    return words | positions_of([negative, positive])


def natural_order(name: str) -> tuple[list[str | int], str]:
    """2 before 10."""
    pieces = re.split("([0-9]{1,30})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _variants(value: str) -> Iterable[str]:
    value = plain(value)
    if re.fullmatch(r"-?\d+", value):
        return value, f"{value}.0", f"{value},0"
    cases = (value.lower(), value.upper(), value.title(), value.capitalize())
    return value, unicodedata.normalize("NFD", value), *cases
