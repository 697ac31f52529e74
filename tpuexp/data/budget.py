"""Keeps the cache within its budget, by evicting the entries that were used longest ago.

Measuring the cache takes time in proportion to its files. So each process adds what it writes to a
running total, and the cache is measured only when that total is over the budget, or is a day old.
"""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.core.sizes import format_size
from tpuexp.data import inventory
from tpuexp.data.cache import FORMAT, cache_root
from tpuexp.data.holds import exclusive, holder_of, holding, users_folder
from tpuexp.data.inventory import EntryInfo
from tpuexp.data.query_results import NEW_DATA

DEFAULT_GB = 50.0
_LEFT_AFTER_EVICTING = 0.9  # of the budget, or a full cache would be measured for every new entry
_TOTAL_VALID_SECONDS = 24 * 3600  # it misses what a killed process or an older version wrote
_HOW_TO_SET = "`tpuexp cache --budget GB` sets the budget"


class _Total(NamedTuple):
    size: int
    measured_at: float


def read_budget() -> float:
    """Return the budget in bytes. It is stored in the cache, so that all its users agree on it."""
    file = _budget_file()
    try:
        gigabytes = json.loads(file.read_bytes())["budget_gb"]
        return math.inf if gigabytes is None else float(gigabytes) * 1e9
    except (FileNotFoundError, NotADirectoryError):
        return DEFAULT_GB * 1e9
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the cache's budget in {file}. {_HOW_TO_SET}.") from error


def write_budget(gigabytes: float) -> None:
    file = _budget_file()
    file.parent.mkdir(parents=True, exist_ok=True)
    limit = gigabytes if math.isfinite(gigabytes) else None
    atomic.write_json(file, {"format": FORMAT, "budget_gb": limit})


@contextmanager
def in_use(*, evicts: bool = True) -> Iterator[None]:
    """Run a job. It holds the entries that it opens, and keeps to the budget before it lets go."""
    with holding():
        try:
            yield
            if evicts:
                keep_to_budget()
        finally:
            with suppress(OSError, UserError):
                _count_new_files()


def keep_to_budget() -> None:
    """Evict entries if the cache has outgrown its budget. A failure to do so never ends a job."""
    holder = holder_of(cache_root(local=True))
    if not holder.is_recorded:  # it has not used the cache, or may only read it
        return
    try:
        total, budget = _count_new_files(), read_budget()
        is_known = total and abs(time.time() - total.measured_at) < _TOTAL_VALID_SECONDS
        if total and is_known and (total.size <= budget or total.size == holder.checked_size):
            return
        was_over = (holder.checked_size or 0) > budget
        holder.checked_size = trim(budget)
        if holder.checked_size > budget and not was_over:
            notify(over_budget(holder.checked_size, budget), warning=True)
    except (OSError, UserError) as error:
        notify(f"The cache may outgrow its budget: {error}", warning=True)


def trim(budget: float) -> int:
    """Measure the cache on the local disk, evict if it is over the budget, and return its size."""
    entries = [e for kind in inventory.KINDS for e in inventory.list_entries(kind, local=True)]
    size = sum(entry.size for entry in entries)
    if size > budget and (freed := evict(entries, size - _LEFT_AFTER_EVICTING * budget)):
        size -= freed
        notify(
            f"Removed {format_size(freed)} of the entries that were used longest ago, to keep the "
            f"cache within its budget of {format_size(budget)}."
        )
    with exclusive(cache_root(local=True)):
        atomic.write_json(_total_file(), _Total(size, time.time()))
    return size


def evict(entries: Iterable[EntryInfo], wanted: float) -> int:
    """Free `wanted` bytes if possible, least recently used first. Return how many were freed."""
    candidates = sorted(filter(can_be_evicted, entries), key=lambda entry: entry.last_used or 0)
    return sum(entry.size for entry in inventory.remove_unheld(candidates, wanted))


def can_be_evicted(entry: EntryInfo) -> bool:
    if entry.last_used is None:  # in a bucket, where the holds of other machines cannot be seen
        return False
    if entry.kind == "queries":  # a database may never give the same rows again
        return entry.about in (inventory.UNFINISHED, NEW_DATA)
    return entry.kind != "experiments"  # the commands that resume those runs name these files


def over_budget(size: int, budget: float) -> str:
    return (
        f"The cache holds {format_size(size)}, over its budget of {format_size(budget)}. What is "
        f"left is in use, is another user's or cannot be made again. {_HOW_TO_SET}."
    )


def _count_new_files() -> _Total | None:
    """Add what this process has written to the running total, and return that."""
    root = cache_root(local=True)
    added = sum(map(inventory.size_of, holder_of(root).take_changed()))
    if not added:
        return _read_total()
    with exclusive(root):
        if total := _read_total():
            total = total._replace(size=total.size + added)
            atomic.write_json(_total_file(), total)
        return total


def _read_total() -> _Total | None:
    try:
        size, measured_at = json.loads(_total_file().read_bytes())
        return _Total(int(size), float(measured_at))
    except (OSError, ValueError, TypeError):
        return None


def _budget_file() -> Path:
    return cache_root(local=True) / "tpuexp-budget.json"


def _total_file() -> Path:
    return users_folder(cache_root(local=True)) / "total"
