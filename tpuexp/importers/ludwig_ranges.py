"""One of Ludwig's hyperopt parameters, in our grammar."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tpuexp.config.overrides import spell
from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.rules import Rule

_KNOWN = {"space", "scale", "type", "categories", "values", "lower", "upper", "low", "high"}
_KNOWN |= {"q", "steps", "base"}  # a log scale is the same in any base
_RAY_SPACES = {
    f"{q}{log}{kind}" for q in ("", "q") for log in ("", "log") for kind in ("uniform", "randint")
}
_MOST_STEPS = 1000


def expression_of(entry: Any, rule: Rule, draft: Draft, *, is_grid: bool) -> tuple[str, list[str]]:
    """The expression, and how it differs from the entry."""
    if not isinstance(entry, dict):
        raise NotCarried("it is not a section of keys")
    changes = [f"without {key}" for key in entry if key not in _KNOWN]
    values = entry.get("categories", entry.get("values"))
    if isinstance(values, list):
        return _choice(values, rule, draft, changes), changes
    space = str(entry.get("space", entry.get("scale", "linear")))
    if space not in (*_RAY_SPACES, "linear", "log"):
        raise NotCarried(f"there is no space like {space}")
    low = _number(entry, "lower" if "lower" in entry else "low")
    high = _number(entry, "upper" if "upper" in entry else "high")
    is_whole = "randint" in space or entry.get("type") == "int"
    is_log, step = "log" in space, _number(entry, "q") if "q" in entry else None
    if space in ("randint", "lograndint"):  # these two leave out their upper end
        high -= 1
    if is_whole and low == 0 and rule.name == "depth":
        low = step or 1
        changes.append("without 0")
    if low == high:
        return _choice([low], rule, draft, changes), changes
    if is_grid and "steps" in entry:
        points = _spaced(low, high, int(_number(entry, "steps")), is_log)
        return _choice(
            [round(p) for p in points] if is_whole else points, rule, draft, changes
        ), changes
    if not is_log and (step or (is_whole and is_grid)):
        step = step or 1
        end = high + (1 if isinstance(step, int) else step / 2)
        return f"range({low}, {round(end, 12)}, {step})", changes
    changes += [f"without {key}" for key in ("q", "steps") if key in entry]
    interval = f"int(interval({low}, {high}))" if is_whole else f"interval({low}, {high})"
    return f"tag(log, {interval})" if is_log else interval, changes


def _choice(values: list[Any], rule: Rule, draft: Draft, changes: list[str]) -> str:
    ours, reason = [], "it has no values"
    for value in values:
        try:
            translated, is_same = rule.translate(value)
            ours.append(spell(draft.checked(rule.key, translated)))
        except NotCarried as error:
            reason = str(error)
            changes.append(f"without {str(value)[:40]}")
            continue
        if not is_same:
            changes.append(f"{translated} for {value}")
    if not ours:
        raise NotCarried(reason)
    return f"choice({', '.join(dict.fromkeys(ours))})"


def _spaced(low: float, high: float, steps: int, is_log: bool) -> list[float]:
    if not 2 <= steps <= _MOST_STEPS or (is_log and min(low, high) <= 0):
        raise NotCarried(f"a grid needs 2 to {_MOST_STEPS:,} steps, and on a log scale no 0")
    shares = [step / (steps - 1) for step in range(steps)]
    points = [low * (high / low) ** s if is_log else low + (high - low) * s for s in shares]
    return [float(f"{point:.6g}") for point in points]


def _number(entry: Mapping[str, Any], key: str) -> float:
    value = entry.get(key)
    with suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return value
    raise NotCarried(f"it needs a number for {key}")
