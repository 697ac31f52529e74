"""Writes times that the data does not have yet, in the way that it writes its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from .blocks import Floats

_PIECE = re.compile(r"\d+|[^\W\d]+|.", re.DOTALL)
_EPOCH = datetime(1970, 1, 1)
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"

Writer = Callable[[datetime], str]


@dataclass(frozen=True)
class Spelling:
    writers: list[Writer]
    tells_day_from_month: bool

    @classmethod
    def learn(cls, labels: Sequence[str], times: Floats) -> "Spelling | None":
        """For each number and word in the labels, find the part of the time that it always is."""
        rows, moments = [_PIECE.findall(label) for label in labels], list(map(_moment, times))
        if len(set(map(len, rows))) != 1:
            return None
        unused, writers = dict(_PARTS), []
        for pieces in map(list, zip(*rows, strict=True)):
            fitting = (
                (part, write)
                for part, ways in unused.items()
                for write in ways
                if all(
                    write(moment) == piece for moment, piece in zip(moments, pieces, strict=True)
                )
            )
            if found := next(fitting, None):
                del unused[found[0]]
                writers.append(found[1])
            elif len(set(pieces)) == 1:
                writers.append(_constant(pieces[0]))
            else:
                return None
        return cls(writers, any(moment.day != moment.month for moment in moments))

    def can_write(self, times: Floats) -> bool:
        return self.tells_day_from_month or all(m.day == m.month for m in map(_moment, times))

    def write(self, time: float) -> str:
        moment = _moment(time)
        return "".join(write(moment) for write in self.writers)


def _moment(seconds: float) -> datetime:
    return _EPOCH + timedelta(seconds=float(seconds))


def _constant(text: str) -> Writer:
    return lambda moment: text


def _formats(*patterns: str) -> list[Writer]:
    def writer(pattern: str) -> Writer:
        return lambda moment: moment.strftime(pattern)

    return list(map(writer, patterns))


def _numbers(number: Callable[[datetime], int]) -> list[Writer]:
    return [lambda moment: f"{number(moment):02d}", lambda moment: str(number(moment))]


def _words(word: Callable[[datetime], str]) -> list[Writer]:
    """In English whatever the locale, since only that is read."""

    def writer(case: Callable[[str], str], length: int | None) -> Writer:
        return lambda moment: case(word(moment)[:length])

    return [writer(case, n) for n in (3, None) for case in (str.title, str.upper, str.lower)]


def _ordinal_suffix(moment: datetime) -> str:
    return "th" if moment.day // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(moment.day % 10, "th")


_PARTS: dict[str, list[Writer]] = {
    "compact date": _formats("%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    "year": _formats("%Y"),
    "month": [*_numbers(lambda m: m.month), *_words(lambda m: _MONTHS.split()[m.month - 1])],
    "day": _numbers(lambda m: m.day),
    "short year": _formats("%y"),
    "hour": [*_numbers(lambda m: m.hour), *_numbers(lambda m: m.hour % 12 or 12)],
    "minute": _formats("%M"),
    "second": _formats("%S"),
    "compact time": _formats("%H%M", "%H%M%S"),
    "quarter": _numbers(lambda m: (m.month + 2) // 3),
    "weekday": _words(lambda m: _WEEKDAYS.split()[m.weekday()]),
    "half of the day": _words(lambda m: "pm" if m.hour >= 12 else "am"),
    "ordinal": [_ordinal_suffix],
}
