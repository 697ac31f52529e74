"""Turns TFRecord files into a source: a part for each file, read and split a block at a time."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

import tpuexp
from tpuexp import (
    Features,
    InputFeature,
    OutputFeature,
    Part,
    Problem,
    Rows,
    Source,
    UserError,
    declare_feature,
)
from tpuexp.typing import Array, JsonObject

from ..features.vocabulary import as_text
from ..problems.fingerprints import fingerprint
from ..problems.rare_classes import DrawnBlock, RareClasses, may_lack_a_class
from ..problems.row_splits import draw_splits, fractions_of, hash_name, unused_fractions
from .files import Record, Values, record_files, require_keys, sample_records, size_of

_POSITION_ID = ("record",)
_BLOCK_RECORDS, _BLOCK_BYTES = 8192, 32_000_000
# Stands in for the unknown count of earlier files' rows, so that rounding evens out over files.
_ROWS_PER_FILE = 1_000_003
_BYTES_READ_TWICE = 200_000_000
_NUMBERS, _ANY = (int, float), (bytes, int, float)
_NOUNS = {bytes: "string", int: "integer", float: "float"}
# For each feature type: the values that it takes alone, those in a list, and that in words.
_ACCEPTED: dict[str, tuple[tuple[type, ...], tuple[type, ...], str]] = {
    "audio": ((bytes,), _NUMBERS, "one encoded recording, or a list of samples"),
    "binary": (_ANY, (), "one value"),
    "category": (_ANY, (), "one value"),
    "date": (_ANY, (), "one value"),
    "image": ((bytes,), (), "one encoded image"),
    "number": (_NUMBERS, (), "one integer or float"),
    "pretrained_text": ((bytes,), (), "one string"),
    "sequence": ((), (bytes, int), "strings or integers"),
    "set": ((), (bytes, int), "strings or integers"),
    "text": ((bytes,), (), "one string"),
    "timeseries": ((), _NUMBERS, "integers or floats"),
    "vector": ((), _NUMBERS, "integers or floats"),
}


def declare_features(
    schema: Mapping[str, JsonObject],
    targets: Sequence[str],
    ids: Sequence[str],
    codings: Mapping[str, JsonObject],
) -> Features:
    """Build the schema's features. Without id keys, an example's id is its file and position."""
    return Features(
        {key: declare_feature("input", key, s) for key, s in schema.items() if key not in targets},
        {key: declare_feature("output", key, schema[key]) for key in targets},
        tuple(ids) or _POSITION_ID,
        {"id_keys": list(ids), "codings": dict(codings)},
    )


def open_records(
    problem: Problem, features: Features, files: Mapping[str, Sequence[Path]], description: str
) -> Source:
    """Open the `files` of each split. A split that they lack is drawn from the training files."""
    fractions = fractions_of(problem, files)
    target, output = next(iter(features.outputs.items()))
    by = target if output.base_type in ("binary", "category") else None
    if any(fractions.values()):
        description += f", stratified by {by}" if by else ", split at random"
    reader, splitter = _Reader(features, features.all), _Splitter(fractions, problem.split_seed, by)

    def parts() -> dict[str, list[Part]]:
        rare = _rare_classes(features, files["train"], splitter) if problem.data_rules > 1 else None
        return {
            split: reader.parts(own, replace(splitter, rare=rare) if split == "train" else None)
            for split, own in files.items()
        }

    return Source(
        description=description,
        fingerprint=" ".join(f"{split} {fingerprint(own)}" for split, own in files.items()),
        features=features,
        parts=parts,
        warnings=unused_fractions(problem, [split for split in files if split != "train"]),
    )


def open_new_records(location: str, features: Features, *, labelled: bool) -> Source:
    files, read = record_files(location), features.all if labelled else features.inputs
    require_keys(files, read, location)
    ids, warnings = features.notes["id_keys"], []
    if not next(sample_records(files)).keys() >= set(ids):
        features = replace(
            features, id_columns=_POSITION_ID, notes={**features.notes, "id_keys": []}
        )
        warnings = [f"There is no {' and '.join(ids)}, so each id is a file and a position."]
    parts = {"test": _Reader(features, read).parts(files, None)}
    digest = f"{fingerprint(files)} {labelled}"
    return Source(location, digest, features, lambda: parts, warnings=[] if labelled else warnings)


@dataclass(frozen=True)
class _Splitter:
    """Assigns training rows to splits, stratified by the output `by` if there is one."""

    fractions: Mapping[str, float]
    seed: int
    by: str | None
    rare: RareClasses | None = None

    def splits(self, rows: Rows, file: Path, start: int) -> Array:
        count = len(rows.ids)
        strata: Array = np.zeros(count)
        if self.by:
            strata = np.unique(list(map(repr, rows.columns[self.by])), return_inverse=True)[1]
        if self.by and start:
            # The first of a stratum is always trained on. In block after block, that would keep
            # rare classes out of validation, so from the second on each row is its own stratum.
            strata = strata + [hash_name(str(start + row), self.seed) for row in range(count)]
        splits = draw_splits(start, strata, self.fractions, self.seed)
        return self.rare.corrected((file, start), splits) if self.rare else splits


def _rare_classes(features: Features, files: Sequence[Path], draw: _Splitter) -> RareClasses | None:
    """It costs a second reading, so large files get it only if a sample shows a rare class."""
    if (by := draw.by) is None or not any(draw.fractions.values()):
        return None
    if sum(file.stat().st_size for file in files) > _BYTES_READ_TWICE:
        sampled = (tuple(record.get(by, ())) or None for record in sample_records(files))
        if not may_lack_a_class(sampled, draw.fractions, files=1):
            return None

    def read() -> Iterator[DrawnBlock]:
        parts = _Reader(features, {by: features.outputs[by]}).parts(files, draw)
        for position, (file, part) in enumerate(zip(files, parts, strict=True)):
            start = position * _ROWS_PER_FILE
            for rows in cast(Iterator[Rows], part.read()):
                yield DrawnBlock((file, start), rows.columns[by], rows.splits)
                start += len(rows.ids)

    return RareClasses(read, draw.fractions)


@dataclass(frozen=True)
class _Reader:
    features: Features
    read: Mapping[str, InputFeature | OutputFeature]

    def parts(self, files: Sequence[Path], splitter: _Splitter | None) -> list[Part]:
        return [
            Part(partial(self._rows, file, position * _ROWS_PER_FILE, splitter))
            for position, file in enumerate(files)
        ]

    def _rows(self, file: Path, start: int, splitter: _Splitter | None) -> Iterator[Rows]:
        for block in _blocks(file):
            ids = [self._id(record, f"{file.name}:{number}") for number, record in block]
            rows = Rows(ids, {key: self._column(key, block, file) for key in self.read})
            yield replace(rows, splits=splitter.splits(rows, file, start)) if splitter else rows
            start += len(block)

    def _id(self, record: Record, place: str) -> str:
        cells = (" ".join(map(as_text, record.get(k, ()))) for k in self.features.notes["id_keys"])
        return Features.id_separator.join(cells) or place

    def _column(self, key: str, block: list[tuple[int, Record]], file: Path) -> list[object]:
        feature, coding, column = self.read[key], self.features.notes["codings"].get(key, {}), []
        for number, record in block:
            try:
                column.append(_feature_value(record.get(key), feature, coding))
            except _TypeMismatch as takes:
                held = describe_values(record[key])
                raise UserError(
                    f"The key {key} holds {held} in record {number:,} of {file}.",
                    f"Its type, {feature.name}, takes {takes}.",
                    f"Fix the record, or change problem.features.{key}.",
                ) from None
        return column


def _blocks(file: Path) -> Iterator[list[tuple[int, Record]]]:
    block, size = [], 0
    for number, record in enumerate(tpuexp.read_tfrecord(file), start=1):
        block.append((number, record))
        size += size_of(record)
        if len(block) == _BLOCK_RECORDS or size >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class _TypeMismatch(Exception):
    """A key's values do not suit its feature type. The argument says which would."""


def _feature_value(
    values: Values | None, feature: InputFeature | OutputFeature, coding: JsonObject
) -> object:
    """Convert a record's values for a key to what the feature takes.

    `coding` may give the `names` that integers stand for, or the sample `rate` of audio.
    """
    if not values:
        return values if feature.base_type == "set" else None
    if "names" in coding and feature.base_type != "number" and isinstance(values[0], int):
        names = coding["names"]  # a label that is withheld is -1
        values = [names[value].encode() for value in values if 0 <= value < len(names)]
        return _feature_value(values, feature, {})
    if feature.base_type not in _ACCEPTED:  # a plugin's type
        return values[0] if len(values) == 1 else values
    alone, in_list, takes = _ACCEPTED[feature.base_type]
    if len(values) == 1 and isinstance(values[0], alone):
        if feature.base_type not in ("image", "audio") and is_binary(values[0]):
            raise _TypeMismatch("no binary data")
        return values[0]
    if not isinstance(values[0], in_list):
        raise _TypeMismatch(takes)
    size = getattr(feature, "size", None)
    if feature.base_type == "vector" and size not in (None, len(values)):
        raise _TypeMismatch(f"{size:,} numbers here")
    return _as_wav(values, coding["rate"]) if "rate" in coding else values


def is_binary(value: object) -> bool:
    """Return whether the value is binary data. One stray byte in a text does not make it so."""
    return (
        isinstance(value, bytes) and b"\0" in value and "\ufffd" in value.decode(errors="replace")
    )


def describe_values(values: Values) -> str:
    if not values:
        return "empty"
    noun = _NOUNS[type(values[0])]
    return f"1 {noun}" if len(values) == 1 else f"{len(values):,} {noun}s"


def format_values(values: Values) -> str:
    """Return a single value as it reads, and otherwise say what the values are."""
    if len(values) != 1:
        return describe_values(values)
    (value,) = values
    if not isinstance(value, bytes):
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    text = value.decode(errors="replace")
    return f"{len(value):,} bytes" if "\ufffd" in text else text


def _as_wav(samples: Values, rate: int) -> bytes:
    """Encode samples as a WAV file, so that the feature resamples them to its own rate."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, list(map(float, samples)), rate, "FLOAT", format="WAV")
    return file.getvalue()
