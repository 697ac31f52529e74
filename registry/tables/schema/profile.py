"""Profiles a table's files in parallel, and merges them into all that type inference needs."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from threading import Event

import numpy as np

import tpuexp
from tpuexp import Task, UserError
from tpuexp.typing import JsonObject

from ...problems.row_splits import hash_indices
from ..blocks import Block, Floats, Integers, check_width
from ..column_types import ColumnTypes, common_type, holds_strings
from ..names import abridge, match_columns
from ..options import READ_KEYS, ReadOptions
from ..read.formats import TableFile
from ..read.locations import find_files
from ..read.scan import FileScan
from ..read.streams import file_version
from .file_profile import ColumnStats, FileProfile, Sampler, profile_file

_CACHE_VERSION = 4
_THREADS = min(os.cpu_count() or 1, 8)
_MAX_NOTICES = 8

_Version = tuple[int, str]


@dataclass(frozen=True)
class TableProfile:
    columns: list[str]
    files: list[TableFile]
    rows: int
    fingerprint: str
    notices: list[str]
    stats: dict[str, ColumnStats]
    types: ColumnTypes
    """The type of each column that has one in all files."""
    sample: Block
    """All rows if they are few, and otherwise a uniform sample, as text and in order."""
    sample_weights: Floats
    """How many rows each row of the sample stands for."""
    sample_indices: Integers
    """Where each row of the sample is among the rows of all files."""

    def type_notes(self, columns: Sequence[str]) -> dict[str, dict[str, str]]:
        """Return the note from which the predictions of these columns get their types back."""
        types = {name: str(self.types[name]) for name in columns if name in self.types}
        return {"arrow_types": types} if types else {}

    def literal_notes(self, feature_types: Mapping[str, str]) -> JsonObject:
        """Return what text must be told about the typed strings, to be read as they were."""
        literals = {
            name: self.stats[name].literals
            for name, feature_type in feature_types.items()
            if feature_type not in ("number", "date")
            and any(holds_strings(file.types.get(name)) for file in self.files)
        }
        return {"literals": literals} if literals else {}

    def with_literals(self, literals: Mapping[str, Sequence[str]]) -> "TableProfile":
        """Return the profile in whose columns these cells, such as `NA`, are values too."""
        stats = {
            name: replace(own, literals=sorted({*own.literals, *literals.get(name, ())}))
            for name, own in self.stats.items()
        }
        return replace(self, stats=stats)


def profile_table(path: str, options: ReadOptions, expected: Sequence[str] = ()) -> TableProfile:
    """Profile the files at a path. `expected` column names help to find the header, if present."""
    files = find_files(path)
    with ThreadPoolExecutor(_THREADS) as pool:  # each is a request, if the files are remote
        versions = tuple(pool.map(file_version, files))
    keys = json.dumps({key: getattr(options, key) for key in (*READ_KEYS, "data_rules")})
    return _profile_table(tuple(files), versions, keys, tuple(sorted(set(expected))))


@lru_cache(maxsize=4)
def _profile_table(
    paths: tuple[Path, ...], versions: tuple[_Version, ...], keys: str, expected: tuple[str, ...]
) -> TableProfile:
    merger, cancelled, options = _Merger(), Event(), ReadOptions(**json.loads(keys))
    names = zip(paths, _display_names(paths), strict=True)
    scans = [FileScan(path, name, options, expected, cancelled) for path, name in names]
    with closing(_profile_files(scans, versions)) as profiles:
        for scan, profile in zip(scans, profiles, strict=True):
            merger.add(scan, profile)
    if not merger.columns:
        what = scans[0].name if len(scans) == 1 else f"Each of the {len(scans):,} files"
        raise UserError(f"{what} is empty, or has a header and no rows.")
    layouts = [asdict(file.layout) for file in merger.files]
    identity = json.dumps([_CACHE_VERSION, list(map(str, paths)), versions, keys, layouts])
    return merger.result(fingerprint=hashlib.sha256(identity.encode()).hexdigest())


def _profile_files(
    scans: list[FileScan], versions: Sequence[_Version]
) -> Generator[FileProfile, None, None]:
    """Yield the profiles in order. Only a few files are read ahead, so that memory stays flat."""
    label = f"Reading {scans[0].name}" if len(scans) == 1 else f"Reading {len(scans):,} files"
    sizes = [size for size, _ in versions]
    pool = ThreadPoolExecutor(_THREADS)
    pending: deque[Future[FileProfile]] = deque()
    try:
        with Task(label, sum(sizes) or None, "bytes") as task:
            finished = 0
            for index, size in enumerate(sizes):
                for later in range(index + len(pending), min(index + 2 * _THREADS, len(scans))):
                    run = copy_context().run  # so that the thread reports to the same listeners
                    pending.append(pool.submit(run, _cached_profile, scans[later], versions[later]))
                while not wait([pending[0]], timeout=0.1).done:
                    under_way = sum(scan.position for scan in scans[index : index + len(pending)])
                    task.advance(max(finished + under_way - task.done, 0))
                yield pending.popleft().result()
                finished += size
                task.advance(max(finished - task.done, 0))
    finally:
        scans[0].cancelled.set()  # all scans share this event
        pool.shutdown(wait=False, cancel_futures=True)


def _cached_profile(scan: FileScan, version: _Version) -> FileProfile:
    options = asdict(scan.options)
    del options["decimal"], options["date_order"]  # they affect only what a cell means
    key = ["table", _CACHE_VERSION, str(scan.path), scan.name, version, options, scan.expected]
    return FileProfile.from_bytes(tpuexp.cached(key, lambda: profile_file(scan).to_bytes()))


def _display_names(paths: Sequence[Path]) -> list[str]:
    """Name each file for messages. A URL's query is left out, since it may be a signature."""
    whole = [str(path).partition("?")[0] if "://" in str(path) else str(path) for path in paths]
    short = [name.rpartition("/")[2] for name in whole]
    names = short if len(set(short)) == len(short) else whole
    return [name.encode(errors="backslashreplace").decode() for name in names]


class _Merger:
    """Merges the profiles of files, whose columns may differ in order and in letter case."""

    def __init__(self) -> None:
        self.columns: list[str] = []
        self.files: list[TableFile] = []
        self._notices: list[str] = []
        self._stats: dict[str, ColumnStats] = {}
        self._sampler = Sampler()
        self._all_json = True

    def add(self, scan: FileScan, profile: FileProfile) -> None:
        self._notices += profile.notices
        if not profile.rows:
            return
        sources = self._match_columns(scan.name, profile)
        types = {c: profile.types[own] for c, own in sources.items() if own in profile.types}
        file = TableFile(
            scan.path, scan.name, scan.options, profile.rows, profile.layout, sources, types
        )
        for column, source in sources.items():
            stats = self._stats.setdefault(column, ColumnStats())
            stats.merge(profile.stats[source] if source else ColumnStats())
        # Evenly spaced keys give each file its exact share of the sample.
        ranks = hash_indices(profile.origins[:, 0]).argsort().argsort()
        keys = (ranks + hash_indices(np.array([len(self.files)]))) / file.rows
        origins = np.column_stack([np.full(len(ranks), len(self.files)), profile.origins])
        self._sampler.add(file.align(profile.sample), keys, origins)
        self.files.append(file)

    def result(self, fingerprint: str) -> TableProfile:
        absent: dict[str, str | None] = dict.fromkeys(self.columns)
        files = [replace(file, columns=absent | file.columns) for file in self.files]
        rows = np.array([file.rows for file in files])
        sample, origins = self._sampler.result()
        owners, indices, lines = origins.T
        notices = self._notices
        if (more := len(notices) - _MAX_NOTICES) > 1:
            notices = [*notices[:_MAX_NOTICES], f"And {more:,} more such notices."]
        separator = ";" if any(file.separator == ";" for file in files) else files[0].separator
        types = {c: common_type(file.types.get(c) for file in files) for c in files[0].types}

        def locate(row: int) -> str:
            file = files[owners[row]]
            return f"{file.layout.unit} {lines[row]} of {file.name}"

        return TableProfile(
            columns=self.columns,
            files=files,
            rows=int(rows.sum()),
            fingerprint=fingerprint,
            notices=notices,
            stats=self._stats,
            types={column: kind for column, kind in types.items() if kind is not None},
            sample=Block(sample, locate=locate, separator=separator),
            sample_weights=rows[owners] / np.bincount(owners)[owners],
            sample_indices=(np.cumsum(rows) - rows)[owners] + indices,
        )

    def _match_columns(self, name: str, profile: FileProfile) -> dict[str, str | None]:
        """Return the file's name for each column. Only JSON files may lack or add columns."""
        sources = {column: column for column in self.columns if column in profile.stats}
        own = [column for column in profile.stats if column not in sources]
        loose = match_columns(own, [column for column in self.columns if column not in sources])
        sources |= {column: source for source, column in loose.items()}
        used = set(sources.values())
        missing = [column[:60] for column in self.columns if column not in sources]
        extra = [column for column in own if column not in used]
        is_json = profile.layout.format == "json"
        if self.files and ((missing and not is_json) or (extra and not self._all_json)):
            differences = {"lacks": missing, "also has": [column[:60] for column in extra]}
            raise UserError(
                f"{name} does not have the columns of {self.files[0].name}.",
                *(f"It {verb} {abridge(names)}." for verb, names in differences.items() if names),
                "The files are read as one table. Pick those that belong to it with a glob, such as"
                " part-*.csv.",
            )
        self._all_json &= is_json
        self.columns += extra
        check_width(len(self.columns), name)
        sources |= {column: column for column in extra}
        return {column: sources.get(column) for column in self.columns}
