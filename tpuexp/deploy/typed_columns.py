"""Predictions as Arrow columns in the data's own types, for Parquet files and data frames."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from tpuexp.catalog.feature import Features, OutputFeature
from tpuexp.core import atomic
from tpuexp.data.arrow_types import recorded_types
from tpuexp.typing import Array

_ROWS_PER_GROUP = 65_536
# Only text that the number would be written as again, so 007, +1 and 1e5 stay text.
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_WHOLE_FLOAT = r"^(0|-?[1-9]\d{0,14})(\.0)?$"
_FRACTION = r"^-?(0|[1-9]\d{0,7})(\.(0|\d{0,6}[1-9]))?$"
_BOOLEAN = r"(?i)^(true|false)$"
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError)


def typed_output(output: OutputFeature, scores: Array, kind: pa.DataType | None) -> pa.Array:
    """Decode an output's scores. `kind` is its column's type, if the training data was typed."""
    values = output.decode_typed(scores)
    values = values if isinstance(values, pa.Array) else pa.array(values)
    if pa.types.is_dictionary(values.type):
        is_categorical = kind is not None and pa.types.is_dictionary(kind)
        classes = _typed_classes(values.dictionary, _value_type(kind))
        if is_categorical:  # not ordered, since the run does not know the categories' order
            return pa.DictionaryArray.from_arrays(values.indices.cast(pa.int32()), classes)
        return classes.take(values.indices)
    if kind is None:
        return values
    if pa.types.is_list(values.type):
        if pa.types.is_string(_value_type(kind)):  # the data wrote its lists as text
            return pa.array(output.decode(scores))
        item = kind.value_type if pa.types.is_nested(kind) else kind
        return pa.ListArray.from_arrays(values.offsets, _typed_values(values.values, item))
    return _typed_values(values, kind)


def with_typed_ids(
    batches: Iterable[pa.RecordBatch], features: Features
) -> Iterator[pa.RecordBatch]:
    """Give each id column the data's type, or make it integers, if all of its text allows that.

    The last id may decide it, so the batches wait on disk.
    """
    recorded = recorded_types(features)
    kinds = {name: recorded.get(name) for name in features.id_columns}
    first = next(batches := iter(batches))
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, first.schema) as writer:
            for batch in chain([first], batches):
                kinds = {n: k for n, k in kinds.items() if _typed_ids(batch[n], k) is not None}
                writer.write(batch.cast(first.schema))
        file.seek(0)
        for batch in pa.ipc.open_stream(file):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield pa.record_batch(columns | {n: _typed_ids(batch[n], k) for n, k in kinds.items()})


def write_parquet(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    group = [next(batches)]
    rows = len(group[0])
    with (
        atomic.replacing(path) as scratch,
        parquet.ParquetWriter(scratch, group[0].schema) as writer,
    ):
        for batch in batches:
            if rows >= _ROWS_PER_GROUP:
                writer.write_table(pa.Table.from_batches(group))
                group, rows = [], 0
            group.append(batch)
            rows += len(batch)
        writer.write_table(pa.Table.from_batches(group))


def _typed_classes(classes: pa.Array, kind: pa.DataType | None) -> pa.Array:
    if kind is not None or not pa.types.is_string(classes.type):
        return classes if kind is None else _typed_values(classes, kind)
    if _all_match(classes, _INTEGER):
        return classes.cast(pa.int64())
    if _all_match(classes, _WHOLE_FLOAT):  # pandas writes integers so if some are missing
        return classes.cast(pa.float64()).cast(pa.int64())
    if _all_match(classes, _FRACTION):
        return classes.cast(pa.float64())
    return classes.cast(pa.bool_()) if _all_match(classes, _BOOLEAN) else classes


def _typed_values(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast to `kind` where that loses nothing. A predicted count of 2.4 is not rounded."""
    if pa.types.is_duration(kind):  # it was learned as seconds
        microseconds = pc.round(pc.multiply(values.cast(pa.float64()), 1e6))
        return microseconds.cast(pa.int64(), safe=False).cast(pa.duration("us"))
    if pa.types.is_floating(values.type):
        return values.cast(kind) if pa.types.is_float32(kind) else values
    with suppress(*_CAST_ERRORS):
        return values.cast(_value_type(kind))
    return values


def _typed_ids(texts: pa.Array, kind: pa.DataType | None) -> pa.Array | None:
    """Return the ids in their type, or None if some must stay text."""
    texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, pa.string()), texts)
    kind = pa.int64() if kind is None else _value_type(kind)
    is_signed = pa.types.is_signed_integer(kind)
    if is_signed and not _all_match(texts, r"^(0|-?[1-9]\d*)$"):
        return None
    with suppress(*_CAST_ERRORS):
        return texts.cast(kind)
    return None


def _value_type(kind: pa.DataType | None) -> pa.DataType | None:
    return kind.value_type if isinstance(kind, pa.DictionaryType) else kind


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return not pc.match_substring_regex(texts, pattern).false_count
