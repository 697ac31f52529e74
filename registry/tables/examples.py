"""A surveyed table as a source's parts, one for each file."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

import tpuexp
from tpuexp import Features, Part, Rows, UserError

from .blocks import Block
from .names import match_columns
from .options import Reading
from .parse.columns import Conventions
from .parse.values import MEDIA_TYPES, Converter, ids_of
from .read.formats import TableFile
from .read.locations import find_files
from .schema.inference import Column
from .schema.profile import Survey, survey
from .splitting import Splitter


class Examples:
    """The rows of some files, read as these features. Their columns may be spelt differently."""

    def __init__(self, found: Survey, features: Features, converter: Converter) -> None:
        self.survey, self._converter = found, converter
        self._sources = match_columns([*features.id_columns, *features.all], found.columns)
        if missing := [name for name in features.inputs if name not in self._sources]:
            more = f" and {len(missing) - 5:,} more" * (len(missing) > 5)
            raise UserError(
                f"{found.files[0].name} lacks the column {', '.join(missing[:5])}{more}.",
                f"It has {', '.join(found.columns[:24])}{', ...' * (len(found.columns) > 24)}.",
            )
        has_ids = all(name in self._sources for name in features.id_columns)
        self.ids = features.id_columns if has_ids else ()
        self.labels = [name for name in features.outputs if self._has_values(name)]
        self._types = {name: features.all[name].name for name in (*features.inputs, *self.labels)}

    @classmethod
    def at(
        cls, location: str, features: Features, reading: Reading, media_root: str | None
    ) -> "Examples":
        found = survey(find_files(location), reading, list(features.inputs))
        return cls(found, features, converter_for(found, features, reading, media_root))

    def without_labels(self) -> None:
        self._types = {name: kind for name, kind in self._types.items() if name not in self.labels}
        self.labels = []

    def fingerprint(self) -> str:
        """The files that a sample of the rows names count too."""
        stamps = hashlib.sha256()
        for name, kind in self._types.items():
            cells = self.survey.sample[self._sources[name]]
            if kind in MEDIA_TYPES and cells.type == pa.string():
                paths = map(self._converter.path, cells.drop_null().to_pylist())
                stamps.update(ascii([_stamp(path) for path in paths]).encode())
        return f"{self.survey.fingerprint} {self.labels} {stamps.hexdigest()}"

    def parts(self, splitter: Splitter | None = None) -> list[Part]:
        parts, start = [], 0
        for file in self.survey.files:
            read = partial(self._rows, file, start, splitter)
            parts.append(Part(read, file.rows))
            start += file.rows
        return parts

    def _has_values(self, name: str) -> bool:
        source = self._sources.get(name)
        return bool(source and not Column(self.survey, source, self._converter.reading).is_blank)

    def _rows(self, file: TableFile, start: int, splitter: Splitter | None) -> Iterator[Rows]:
        for own in file.blocks():
            block, first = self._renamed(own), start + own.first
            values = {n: self._converter.values(block, n, kind) for n, kind in self._types.items()}
            yield Rows(ids_of(block, self.ids, first), values, splitter and splitter(block, first))

    def _renamed(self, block: Block) -> Block:
        names = {source: name for name, source in self._sources.items()}
        columns = [names.get(column, column) for column in block.table.column_names]
        return replace(block, table=block.table.rename_columns(columns))


def converter_for(
    found: Survey, features: Features, reading: Reading, media_root: str | None
) -> Converter:
    return Converter(
        reading,
        Conventions(**features.notes["conventions"]),
        root_of(found, media_root),
        features.notes.get("numeric_classes", ()),
    )


def root_of(found: Survey, media_root: str | None) -> Path:
    return tpuexp.open_location(media_root) if media_root else found.files[0].path.parent


def _stamp(path: Path) -> tuple[str, int, float]:
    try:
        status = None if "://" in str(path) else path.stat()
    except (OSError, ValueError):
        status = None
    return (str(path), status.st_size, status.st_mtime) if status else (str(path), 0, 0.0)
