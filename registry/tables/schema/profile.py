"""Reads a table's files once, and keeps all that is needed to infer its types."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa

import tpuexp
from tpuexp import Task, UserError

from ..blocks import Block, Floats, Integers
from ..options import Reading
from ..read.formats import TableFile
from ..read.streams import Visit, stamp_of
from .file_profile import Findings, examine
from .joining import Joiner

__all__ = ["Block", "Survey", "TableFile", "survey"]

_VERSION = 1
_THREADS = min(os.cpu_count() or 1, 8)
_MOST_NOTICES = 8

_Stamp = tuple[int, str]


@dataclass(frozen=True)
class Survey:
    columns: list[str]
    files: list[TableFile]
    rows: int
    fingerprint: str
    notices: list[str]
    sample: pa.Table
    """All rows if they are few, else a uniform sample; in order either way."""
    weights: Floats
    """How many rows each row of the sample stands for."""
    distinct: dict[str, list[str] | None]
    """All different cells of a column, if they are few."""
    odd: dict[str, list[tuple[str, str]] | None]
    """Those that are neither a number nor a blank, each with its place, if they are few."""
    sample_block: Block
    sample_indices: Integers
    """Where each row of the sample is among the rows of all files."""


def survey(files: Sequence[Path], reading: Reading, expected: Sequence[str] = ()) -> Survey:
    """`expected` are names of columns. They help to find the header, but need not be there."""
    keys = {field.name: getattr(reading, field.name) for field in fields(Reading)}
    with ThreadPoolExecutor(_THREADS) as pool:  # each is a request, if the files are remote
        stamps = tuple(pool.map(stamp_of, files))
    return _survey(tuple(files), stamps, json.dumps(keys), tuple(sorted(set(expected))))


@lru_cache(maxsize=4)
def _survey(
    paths: tuple[Path, ...], stamps: tuple[_Stamp, ...], keys: str, expected: tuple[str, ...]
) -> Survey:
    joiner, stop = Joiner(), Event()
    visits = [Visit(path, name, stop) for path, name in zip(paths, _names(paths), strict=True)]
    with closing(_examined(visits, stamps, Reading(**json.loads(keys)), expected)) as examined:
        for visit, findings in zip(visits, examined, strict=True):
            joiner.add(visit, findings)
    if not joiner.columns:
        what = visits[0].name if len(visits) == 1 else f"Each of the {len(visits):,} files"
        raise UserError(f"{what} is empty, or has a header and no rows.")
    files, (sample, labels) = joiner.files(), joiner.sample()
    owners, indices, lines = labels.T
    rows = np.array([file.rows for file in files])
    layouts = [asdict(file.layout) for file in files]
    identity = json.dumps([_VERSION, list(map(str, paths)), stamps, keys, layouts])
    return Survey(
        columns=joiner.columns,
        files=files,
        rows=int(rows.sum()),
        fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
        notices=_abridged(joiner.notices),
        sample=sample,
        weights=rows[owners] / np.bincount(owners)[owners],
        distinct=joiner.distinct,
        odd=joiner.odd,
        sample_block=Block(
            sample,
            place=lambda row: files[owners[row]].place(int(lines[row])),
            separator=";" if any(file.separator == ";" for file in files) else files[0].separator,
        ),
        sample_indices=(np.cumsum(rows) - rows)[owners] + indices,
    )


def _examined(
    visits: list[Visit], stamps: Sequence[_Stamp], reading: Reading, expected: Sequence[str]
) -> Generator[Findings, None, None]:
    """In order, with only a few files ahead, so that memory stays flat however many there are."""
    label = f"Reading {visits[0].name}" if len(visits) == 1 else f"Reading {len(visits):,} files"
    sizes = [size for size, _ in stamps]
    pool = ThreadPoolExecutor(_THREADS)
    ahead: deque[Future[Findings]] = deque()
    try:
        with Task(label, sum(sizes) or None, "bytes") as task:
            finished = 0
            for index, size in enumerate(sizes):
                for later in range(index + len(ahead), min(index + 2 * _THREADS, len(visits))):
                    ahead.append(
                        pool.submit(_findings, visits[later], stamps[later], reading, expected)
                    )
                while not wait([ahead[0]], timeout=0.1).done:
                    under_way = sum(visit.position for visit in visits[index : index + len(ahead)])
                    task.advance(max(finished + under_way - task.done, 0))
                yield ahead.popleft().result()
                finished += size
                task.advance(max(finished - task.done, 0))
    finally:
        visits[0].stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _findings(visit: Visit, stamp: _Stamp, reading: Reading, expected: Sequence[str]) -> Findings:
    keys: dict[str, Any] = asdict(reading)
    del keys["decimal"], keys["date_order"]  # they bear only on what a cell means
    key = ["table", _VERSION, str(visit.path), visit.name, stamp, keys, expected]
    content = tpuexp.cached(key, lambda: examine(visit, reading, expected).to_bytes())
    return Findings.from_bytes(content)


def _names(paths: Sequence[Path]) -> list[str]:
    """What messages call each file. A URL's query is left out, since it may be a signature."""
    whole = [str(path).partition("?")[0] if "://" in str(path) else str(path) for path in paths]
    short = [name.rpartition("/")[2] for name in whole]
    names = short if len(set(short)) == len(short) else whole
    return [name.encode(errors="backslashreplace").decode() for name in names]


def _abridged(notices: list[str]) -> list[str]:
    if len(notices) <= _MOST_NOTICES + 1:
        return notices
    return [*notices[:_MOST_NOTICES], f"And {len(notices) - _MOST_NOTICES:,} more such notices."]
