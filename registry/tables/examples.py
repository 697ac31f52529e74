"""Turns a profiled table into a source's parts, one for each file."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import Features, Part, Rows, UserError

from .blocks import Block, as_mask
from .media_folders import is_sample_submission, media_folder
from .names import abridge, match_columns
from .options import ReadOptions
from .parse.values import MEDIA_TYPES, ColumnParser
from .parse.weights import parse_weights
from .read.formats import TableFile
from .schema.inference import ColumnSample
from .schema.profile import TableProfile
from .schema.tagging import check_tag_counts
from .splitting import FoldKeys, Splitter


class TableExamples:
    """A table's rows, read as the given features. Its column names may differ in case."""

    def __init__(
        self,
        profile: TableProfile,
        features: Features,
        options: ReadOptions,
        root: str | None,
        split: str = "",
    ) -> None:
        self.profile, self._features = profile, features
        self.parser = ColumnParser.of(features, options)
        self._sources = match_columns([*features.id_columns, *features.all], profile.columns)
        self._wanted_weight = features.sample_weight
        if missing := [name for name in features.inputs if name not in self._sources]:
            raise UserError(
                f"{profile.files[0].name} lacks the column {abridge(missing)}.",
                f"It has {abridge(profile.columns, 24)}.",
            )
        has_ids = all(name in self._sources for name in features.id_columns)
        self.ids = features.id_columns if has_ids else ()
        self.labels = [name for name in features.outputs if self._has_values(name)]
        if options.data_rules >= 2 and split != "train" and self._is_sample_submission:
            self.labels = []  # they only fill its columns
        media = [self._sources[n] for n, f in features.inputs.items() if f.is_one_of(MEDIA_TYPES)]
        self._media = media_folder(
            profile, options, root, split, media, has_labels=bool(self.labels)
        )
        self.parser = replace(self.parser, media=self._media)
        self._types = {n: features.all[n].base_type for n in (*features.inputs, *self.labels)}
        if self._wanted_weight:
            taken = {self._sources.get(name) for name in features.all}
            free = [column for column in profile.columns if column not in taken]
            self._sources |= match_columns([self._wanted_weight], free)

    @property
    def _is_sample_submission(self) -> bool:
        return is_sample_submission(self.profile.files[0].name)

    @property
    def weight(self) -> str | None:
        """The name of the weights, if the table has them. Without labels, they are not read."""
        return self._wanted_weight if self.labels and self._wanted_weight in self._sources else None

    def weight_warnings(self) -> list[str]:
        if self.weight or not (self.labels and self._wanted_weight):
            return []
        name = self.profile.files[0].name
        return [f"{name} has no {self._wanted_weight}, so its metrics weigh all rows equally."]

    def drop_labels(self) -> None:
        self._types = {name: kind for name, kind in self._types.items() if name not in self.labels}
        self.labels = []

    def media_remarks(self) -> list[str]:
        """Say where ids are looked up, since another folder may hold files of the same names."""
        names = [name for name in self.ids if self._types.get(name) in MEDIA_TYPES]
        return [f"The column {name} names files in {self._media.root}." for name in names]

    def fingerprint(self) -> str:
        """Fingerprint the table, and the media files that its sampled rows name."""
        media = hashlib.sha256()
        self._media.forget()
        for name, kind in self._types.items():
            cells = self.profile.sample.text(self._sources[name])
            if kind in MEDIA_TYPES and cells.type == pa.string():
                paths = (self._media.path(cell, kind) for cell in cells.drop_null().to_pylist())
                media.update(ascii([_file_stamp(path) for path in paths]).encode())
        return f"{self.profile.fingerprint} {self.labels} {media.hexdigest()}"

    def parts(
        self, splitter: Splitter | None = None, fold_keys: FoldKeys | None = None
    ) -> list[Part]:
        parts, start = [], 0
        for file in self.profile.files:
            parts.append(Part(partial(self._read, file, start, splitter, fold_keys), file.rows))
            start += file.rows
        return parts

    def _has_values(self, name: str) -> bool:
        if (source := self._sources.get(name)) is None:
            return False
        literals = self.parser.literals.get(name, ())
        return not ColumnSample(self.profile, source, self.parser.options, literals).is_empty

    def _read(
        self,
        file: TableFile,
        file_start: int,
        splitter: Splitter | None,
        fold_keys: FoldKeys | None,
    ) -> Iterator[Rows]:
        names = {source: name for name, source in self._sources.items()}
        for block in file.blocks():
            columns = [names.get(column, column) for column in block.table.column_names]
            types = {names.get(column, column): kind for column, kind in block.types.items()}
            block = replace(block, table=block.table.rename_columns(columns), types=types)
            start = file_start + block.start
            values = {n: self.parser.values(block, n, kind) for n, kind in self._types.items()}
            check_tag_counts(self._features, values, block.locate)
            if weight := self.weight:
                is_labelled = np.any([as_mask(values[n].is_valid()) for n in self.labels], axis=0)
                values[weight] = parse_weights(self.parser, block, weight, is_labelled)
            splits = splitter(block, start) if splitter else None
            keys = fold_keys(block) if fold_keys else None
            yield Rows(self._ids(block, start), values, splits, keys)

    def _ids(self, block: Block, start: int) -> pa.Array:
        if not self.ids:  # the number serves only to name a row that is skipped
            rows = pa.array(np.arange(start + 1, start + 1 + len(block.table))).cast(pa.string())
            return pc.binary_join_element_wise("row", rows, " ")
        cells = (block.text(name).cast(pa.string()).fill_null("") for name in self.ids)
        return pc.binary_join_element_wise(*cells, Features.id_separator)


def _file_stamp(path: Path) -> tuple[str, int, float]:
    if "://" not in str(path):
        with suppress(OSError, ValueError):
            status = path.stat()
            return str(path), status.st_size, status.st_mtime
    return str(path), 0, 0.0
