"""Finds TFRecord files, and looks into them."""

from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import tpuexp
from tpuexp import UserError

from ..tables.read.locations import find_files

Record = dict[str, list[Any]]

_BESIDE_RECORDS = (".json", ".txt", ".csv", ".pbtxt", ".idx", ".index")
_MOST_RECORDS, _MOST_BYTES = 20_000, 200_000_000
_FILES_SAMPLED = 8
_KEYS_SHOWN = 24


def record_files(location: str) -> list[Path]:
    files = find_files(location)
    return [file for file in files if file.suffix.lower() not in _BESIDE_RECORDS] or files


def size_of(record: Record) -> int:
    """About the bytes that it takes in memory."""
    return sum(
        sum(map(len, values)) if values and isinstance(values[0], bytes) else 32 * len(values)
        for values in record.values()
    )


def sample(files: Sequence[Path], most: int = _MOST_RECORDS) -> Iterator[Record]:
    """The first records of a few of the files. They are read only as far as they are asked for."""
    chosen, count = files[:: -(-len(files) // _FILES_SAMPLED)], 0
    for file in chosen:
        room = _MOST_BYTES // len(chosen)
        for record in islice(tpuexp.read_tfrecord(file), -(-most // len(chosen))):
            count += 1
            yield record
            if (room := room - size_of(record)) < 0:
                break
    if not count:
        if len(chosen) == len(files):
            raise UserError(
                f"There are no records in {files[0]}{' or beside it' * (len(files) > 1)}."
            )
        yield from sample([file for file in files if file not in chosen], most)


def require_keys(files: Sequence[Path], keys: Collection[str], location: str) -> None:
    """One record may lack a key, as a blank. If all do, it is a mistake."""
    seen: set[str] = set()
    count = 0
    for record in sample(files):
        count += 1
        seen.update(record)
        if seen.issuperset(keys):
            return
    lacking = next(key for key in keys if key not in seen)
    others = sorted(seen.difference(keys))
    near = [key for key in others if key.casefold().endswith(lacking.casefold())]
    near = near or get_close_matches(lacking, others, n=1)
    raise UserError(
        f"None of the {count:,} records looked at in {location} has the key {lacking}."
        + (f" Did you mean {near[0]}?" if near else ""),
        f"Their keys are {shown(sorted(seen))}.",
    )


def shown(names: Sequence[str]) -> str:
    more = f" and {len(names) - _KEYS_SHOWN:,} more" * (len(names) > _KEYS_SHOWN)
    return ", ".join(names[:_KEYS_SHOWN]) + more or "none"
