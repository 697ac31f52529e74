"""TFRecord files as a source: a part for each file, read and split a block at a time."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tpuexp
from tpuexp import Features, Part, Problem, Rows, Source, UserError, declare_feature

from ..features.vocabulary import as_text
from ..problems.fingerprints import fingerprint
from ..problems.row_splits import draw_splits, fractions_of, hash_name, unused_fractions
from .files import Record, record_files, require_keys, sample, size_of

_PLACE = ("record",)
_BLOCK_RECORDS, _BLOCK_BYTES = 8192, 32_000_000
# Stands in for the count of the files before, which is not known. Rounding evens out by it.
_ROWS_A_FILE = 1_000_003
_NUMBERS, _ANY = (int, float), (bytes, int, float)
_NOUNS = {bytes: "string", int: "integer", float: "float"}
# The kinds of value that each type takes alone and in a list, and the words for that.
_TAKES: dict[str, tuple[tuple[type, ...], tuple[type, ...], str]] = {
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


def declared(
    schema: Mapping[str, Mapping[str, Any]],
    targets: Sequence[str],
    ids: Sequence[str],
    codings: Mapping[str, Any],
) -> Features:
    """Without id keys, an example is known by its file and its number there."""
    return Features(
        {key: declare_feature("input", key, s) for key, s in schema.items() if key not in targets},
        {key: declare_feature("output", key, schema[key]) for key in targets},
        tuple(ids) or _PLACE,
        {"id_keys": list(ids), "codings": dict(codings)},
    )


def open_records(
    problem: Problem, features: Features, files: Mapping[str, Sequence[Path]], description: str
) -> Source:
    """`files` has the training split, and any other that the data brings."""
    fractions = fractions_of(problem, files)
    target, output = next(iter(features.outputs.items()))
    by = target if output.name in ("binary", "category") else None
    how = [f"stratified by {by}" if by else "split at random"] * any(fractions.values())
    reader, draw = _Reader(features, features.all), _Draw(fractions, problem.split_seed, by)
    return Source(
        description=", ".join([description, *how]),
        fingerprint=" ".join(f"{split} {fingerprint(own)}" for split, own in files.items()),
        features=features,
        parts=lambda: {
            split: reader.parts(own, draw if split == "train" else None)
            for split, own in files.items()
        },
        warnings=unused_fractions(problem, [split for split in files if split != "train"]),
    )


def open_new_records(location: str, features: Features, *, labelled: bool) -> Source:
    files, read = record_files(location), features.all if labelled else features.inputs
    require_keys(files, read, location)
    ids, warnings = features.notes["id_keys"], []
    if not next(sample(files)).keys() >= set(ids):
        features = replace(features, id_columns=_PLACE, notes={**features.notes, "id_keys": []})
        warnings = [f"There is no {' and '.join(ids)}, so records go by their file and number."]
    parts = {"test": _Reader(features, read).parts(files, None)}
    stamp = f"{fingerprint(files)} {labelled}"
    return Source(location, stamp, features, lambda: parts, warnings=[] if labelled else warnings)


@dataclass(frozen=True)
class _Draw:
    fractions: Mapping[str, float]
    seed: int
    by: str | None

    def splits(self, rows: Rows, start: int) -> Any:
        count = len(rows.ids)
        strata: Any = np.zeros(count)
        if self.by:
            strata = np.unique(list(map(repr, rows.columns[self.by])), return_inverse=True)[1]
        if self.by and start:
            # The first of a stratum is always trained on. In block after block, that would keep
            # rare classes out of validation, so from the second on each row is its own stratum.
            strata = strata + [hash_name(str(start + row), self.seed) for row in range(count)]
        return draw_splits(start, strata, self.fractions, self.seed)


@dataclass(frozen=True)
class _Reader:
    features: Features
    read: Mapping[str, Any]

    def parts(self, files: Sequence[Path], draw: _Draw | None) -> list[Part]:
        return [
            Part(partial(self._rows, file, position * _ROWS_A_FILE, draw))
            for position, file in enumerate(files)
        ]

    def _rows(self, file: Path, start: int, draw: _Draw | None) -> Iterator[Rows]:
        for block in _blocks(file):
            ids = [self._id(record, f"{file.name}:{number}") for number, record in block]
            rows = Rows(ids, {key: self._column(key, block, file) for key in self.read})
            yield replace(rows, splits=draw.splits(rows, start)) if draw else rows
            start += len(block)

    def _id(self, record: Record, place: str) -> str:
        cells = (" ".join(map(as_text, record.get(k, ()))) for k in self.features.notes["id_keys"])
        return Features.id_separator.join(cells) or place

    def _column(self, key: str, block: list[tuple[int, Record]], file: Path) -> list[Any]:
        feature, coding, column = self.read[key], self.features.notes["codings"].get(key, {}), []
        for number, record in block:
            try:
                column.append(value_of(record.get(key), feature, coding))
            except Misfit as takes:
                raise UserError(
                    f"The key {key} holds {described(record[key])} in record {number:,} of {file}.",
                    f"Its type, {feature.name}, takes {takes}.",
                    f"Mend the record, or change problem.features.{key}.",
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


class Misfit(Exception):
    """What a key holds is not what its type takes. The argument is what it does take."""


def value_of(values: list[Any] | None, feature: Any, coding: Mapping[str, Any]) -> Any:
    """`coding` may give the `names` that integers stand for, or the `rate` of samples."""
    if not values:
        return values if feature.name == "set" else None
    if "names" in coding and feature.name != "number" and isinstance(values[0], int):
        names = coding["names"]  # a label that is withheld is -1
        values = [names[value].encode() for value in values if 0 <= value < len(names)]
        return value_of(values, feature, {})
    if feature.name not in _TAKES:  # a plugin's type
        return values[0] if len(values) == 1 else values
    alone, in_list, takes = _TAKES[feature.name]
    if len(values) == 1 and isinstance(values[0], alone):
        if feature.name not in ("image", "audio") and is_binary(values[0]):
            raise Misfit("no binary data")
        return values[0]
    if not isinstance(values[0], in_list):
        raise Misfit(takes)
    if feature.name == "vector" and feature.size not in (None, len(values)):
        raise Misfit(f"{feature.size:,} numbers here")
    return _as_wav(values, coding["rate"]) if "rate" in coding else values


def is_binary(value: Any) -> bool:
    """A stray byte in a text is not enough."""
    return (
        isinstance(value, bytes) and b"\0" in value and "\ufffd" in value.decode(errors="replace")
    )


def described(values: list[Any]) -> str:
    if not values:
        return "empty"
    return f"{len(values):,} {_NOUNS[type(values[0])]}{'s' * (len(values) > 1)}"


def _as_wav(samples: list[Any], rate: int) -> bytes:
    """So that they are resampled to whatever rate the feature has."""
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, list(map(float, samples)), rate, "FLOAT", format="WAV")
    return file.getvalue()
