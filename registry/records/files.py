"""Finds TFRecord files, and samples their records."""

import math
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import tpuexp
from tpuexp import UserError

from ..tables.read.locations import find_files

Values = list[Any]
"""What a record holds under one key: bytes, floats or integers, as its writer chose."""
Record = dict[str, Values]

_SIDECAR_SUFFIXES = (".json", ".txt", ".csv", ".pbtxt", ".idx", ".index")
_MAX_RECORDS, _MAX_BYTES = 20_000, 200_000_000
_FILES_SAMPLED = 8
_KEYS_SHOWN = 24


def record_files(location: str) -> list[Path]:
    files = find_files(location)
    return [file for file in files if file.suffix.lower() not in _SIDECAR_SUFFIXES] or files


def size_of(record: Record) -> int:
    """Estimate the bytes that the record takes in memory."""
    return sum(
        sum(map(len, values)) if values and isinstance(values[0], bytes) else 32 * len(values)
        for values in record.values()
    )


def sample_records(files: Sequence[Path], limit: int = _MAX_RECORDS) -> Iterator[Record]:
    """Lazily yield the first records of a few files, spread evenly over the list."""
    chosen, count = files[:: math.ceil(len(files) / _FILES_SAMPLED)], 0
    for file in chosen:
        room = _MAX_BYTES // len(chosen)
        for record in islice(tpuexp.read_tfrecord(file), math.ceil(limit / len(chosen))):
            count += 1
            yield record
            room -= size_of(record)
            if room < 0:
                break
    if not count:
        if len(chosen) == len(files):
            others = " or the files beside it" if len(files) > 1 else ""
            raise UserError(f"There are no records in {files[0]}{others}.")
        yield from sample_records([file for file in files if file not in chosen], limit)


def require_keys(files: Sequence[Path], keys: Collection[str], location: str) -> None:
    """Refuse a key that no sampled record has. In some records it may be a missing value."""
    seen: set[str] = set()
    count = 0
    for record in sample_records(files):
        count += 1
        seen.update(record)
        if seen.issuperset(keys):
            return
    missing = next(key for key in keys if key not in seen)
    others = sorted(seen.difference(keys))
    near = [key for key in others if key.casefold().endswith(missing.casefold())]
    near = near or get_close_matches(missing, others, n=1)
    raise UserError(
        f"None of the {count:,} records looked at in {location} has the key {missing}."
        + (f" Did you mean {near[0]}?" if near else ""),
        f"Their keys are {format_names(sorted(seen))}.",
    )


def format_names(names: Sequence[str]) -> str:
    listed, rest = ", ".join(names[:_KEYS_SHOWN]), len(names) - _KEYS_SHOWN
    return f"{listed} and {rest:,} more" if rest > 0 else listed or "none"
