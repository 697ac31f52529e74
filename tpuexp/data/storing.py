"""Turns the examples that a part reads into Arrow tables of stored values, and those to records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeAlias, cast

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tpuexp.catalog.feature import Feature, Features, Stored, UnusableValue
from tpuexp.catalog.problem import Example, Rows
from tpuexp.core.errors import UserError
from tpuexp.data.records import CRC_MASK, Record, record_header
from tpuexp.data.shards import ID_KEY, WEIGHT_KEY, missing_key, record_key, values_per_example

Column: TypeAlias = "pa.Array | Sequence[object]"

FOLD_KEYS = ("fold_key", "last_fold_key")
"""The columns that hold `Rows.fold_keys` in a stored table. No shard has them."""

_ARROW_TYPES = {"string": pa.binary(), "int64": pa.int64(), "float32": pa.float32()}
_BYTES_ENCODED_AT_ONCE = 4_000_000
_VALUES_PER_CHUNK = 2_000_000
_EXAMPLES_PER_CHUNK = 64  # each may be a whole file, of any size


@dataclass(frozen=True)
class Chunk:
    splits: dict[str, pa.Table]
    """A table for each split, with a column for each key of a record."""
    skipped: list[tuple[str, str]]

    @property
    def rows(self) -> int:
        return sum(map(len, self.splits.values())) + len(self.skipped)


def stored_chunks(
    read: Iterable[Example | Rows], split: str, features: Features
) -> Iterator[Chunk]:
    size = max(_VALUES_PER_CHUNK // values_per_example(features), 1)
    items = iter(read)
    for item in items:
        if isinstance(item, Example):
            more = islice(items, min(size, _EXAMPLES_PER_CHUNK) - 1)
            item = _as_rows([item, *cast(Iterator[Example], more)])  # a part yields one kind
        for start in range(0, len(item.ids), size):
            yield _store(_slice(item, slice(start, start + size)), split, features)


def stored_table(records: list[Record], features: Features) -> pa.Table:
    """Return the table that a labelled shard's records were written from."""
    types = {ID_KEY: pa.binary()}
    types |= {record_key(name): _ARROW_TYPES[f.stored_as] for name, f in features.all.items()}
    types |= {missing_key(name): pa.int64() for name in features.outputs}
    if WEIGHT_KEY in records[0]:
        types[WEIGHT_KEY] = pa.binary()
    values = {key: [record.get(key, [None])[0] for record in records] for key in types}
    return pa.table(values, pa.schema(types))


def total_weight(table: pa.Table) -> float:
    return float(np.frombuffer(b"".join(table[WEIGHT_KEY].to_pylist()), "<f8").sum())


def _as_rows(examples: list[Example]) -> Rows:
    names = {name for example in examples for name in example.values}
    columns = {name: [example.values.get(name) for example in examples] for name in names}
    return Rows([example.id for example in examples], columns)


def _slice(rows: Rows, span: slice) -> Rows:
    columns = {name: column[span] for name, column in rows.columns.items()}
    splits, keys = (None if own is None else own[span] for own in (rows.splits, rows.fold_keys))
    return Rows(rows.ids[span], columns, splits, keys)


def _store(rows: Rows, default_split: str, features: Features) -> Chunk:
    reasons: dict[int, str] = {}  # why a row is unusable
    columns = {ID_KEY: _stored_ids(rows.ids)}
    outputs = [name for name in features.outputs if name in rows.columns]
    for name, feature in features.all.items():
        if name in features.inputs or name in outputs:
            where = f"{name}: " if len(features.inputs) > 1 else ""
            values = rows.columns[features.column_of(name)]
            columns[record_key(name)] = stored_column(feature, values, reasons, where)
    if rows.fold_keys is not None:
        keys = np.asarray(rows.fold_keys, float).reshape(len(rows.ids), -1)
        columns |= dict(zip(FOLD_KEYS, map(pa.array, (keys[:, 0], keys[:, -1])), strict=True))
    for name in outputs:
        _check_domain(name, features, columns)
    if outputs and features.sample_weight and features.sample_weight in rows.columns:
        weights = np.asarray(rows.columns[features.sample_weight], "<f8")
        columns[WEIGHT_KEY] = pa.array(weights.view("V8"), pa.binary(8)).cast(pa.binary())

    count = len(rows.ids)
    splits = np.full(count, default_split) if rows.splits is None else np.asarray(rows.splits)
    missing = {name: _is_missing(rows.columns[name]) for name in outputs}
    for name, is_missing in missing.items():
        columns[missing_key(name)] = pa.array(np.ones(count, np.int64), mask=~is_missing)
    if missing:
        is_unlabelled = np.all(list(missing.values()), axis=0)
        for row in np.flatnonzero(is_unlabelled & (splits != "test")):  # test rows need no label
            reasons.setdefault(int(row), f"its {' and '.join(outputs)} is missing")

    if reasons and default_split == "test" and not features.id_columns:
        first = min(reasons)
        raise UserError(
            f"Cannot use {_display_id(columns[ID_KEY][first].as_py())}: {reasons[first]}.",
            "Fix it or leave it empty. Without ids, skipping it would shift the predictions.",
        )
    is_kept = np.ones(count, bool)
    is_kept[list(reasons)] = False
    table = pa.table(columns)
    members = {str(split): is_kept & (splits == split) for split in dict.fromkeys(splits.tolist())}
    return Chunk(
        {split: table.filter(is_in) for split, is_in in members.items() if is_in.any()},
        [(_display_id(columns[ID_KEY][row].as_py()), reasons[row]) for row in sorted(reasons)],
    )


def _check_domain(name: str, features: Features, columns: dict[str, pa.Array]) -> None:
    output = features.outputs[name]
    if output._domain() and (outside := output._first_outside_domain(columns[record_key(name)])):
        row, value = outside
        example = _display_id(columns[ID_KEY][row].as_py())
        where = f"for the id {example}" if features.id_columns else f"in {example}"
        raise UserError(
            f"{name} is {value:g} {where}, but {output._domain()}.",
            "Correct such values, leave them empty, or do without that setting.",
        )


def stored_column(
    feature: Feature, values: Column, reasons: dict[int, str], where: str = ""
) -> pa.Array:
    """Return the values as they are stored, and add each unusable row to `reasons`."""
    arrow_type = _ARROW_TYPES[feature.stored_as]
    if (stored := feature.store_all(values)) is not None:
        return stored.cast(arrow_type)
    results: list[Stored | None] = []
    for row, value in enumerate(values.to_pylist() if isinstance(values, pa.Array) else values):
        try:
            results.append(feature.store(value))
        except UnusableValue as reason:
            results.append(None)
            file = f": {value}" if hasattr(value, "read_bytes") else ""  # a Path, or a URL's
            reasons.setdefault(row, f"{where}{reason}{file}")
    return pa.array(results, arrow_type)


def _stored_ids(ids: Column) -> pa.Array:
    if isinstance(ids, pa.Array):
        return ids.cast(pa.string()).cast(pa.binary()).fill_null(b"")
    return pa.array([str(name).encode(errors="backslashreplace") for name in ids], pa.binary())


def _is_missing(values: Column) -> NDArray[np.bool_]:
    if isinstance(values, pa.Array):
        return np.asarray(values.is_null())
    return np.array([value is None for value in values], bool)


def _display_id(stored_id: bytes) -> str:
    return stored_id.decode().replace(Features.id_separator, " ")


def encode_table(table: pa.Table) -> Iterator[bytes]:
    """Yield the table's rows as TFRecords, a few megabytes at a time."""
    rows = max(len(table) * _BYTES_ENCODED_AT_ONCE // max(table.nbytes, 1), 1)
    for start in range(0, len(table), rows):
        yield _encode_rows(table.slice(start, rows))


def _encode_rows(table: pa.Table) -> bytes:
    """Encode every row as `encode_record` would. A null is left out.

    The bytes around a value depend only on its length, so they are made once for each length.
    """
    fields = []
    for key, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count < len(column):
            list_number, payload = _payload(column.combine_chunks())
            start, lengths = (
                partial(_entry_start, key.encode(), list_number),
                pc.binary_length(payload),
            )
            is_even = not lengths.null_count and np.ptp(lengths.to_numpy()) == 0  # as numbers are
            starts = start(lengths[0].as_py()) if is_even else _map_distinct(lengths, start)
            fields += [starts, payload]
    entries = _concatenate(*fields)
    records = _concatenate(_map_lengths(entries, partial(_field_start, 1)), entries)
    crc = np.fromiter(map(google_crc32c.value, records.to_pylist()), np.uint32, len(records))
    masked = (((crc >> 15) | (crc << 17)) + np.uint32(CRC_MASK)).astype("<u4")
    checksums = pa.array(masked.view("V4"), pa.binary(4)).cast(pa.binary())
    framed = _concatenate(_map_lengths(records, record_header), records, checksums)
    size = np.frombuffer(framed.buffers()[1], np.int32)[len(framed)]
    return bytes(framed.buffers()[2][:size])


def _payload(column: pa.Array) -> tuple[int, pa.Array]:
    """Return the field number of the list that holds such values, and each value in wire format."""
    if pa.types.is_binary(column.type):
        return 1, column
    if pa.types.is_floating(column.type):
        return 2, column.view(pa.binary(4)).cast(pa.binary())
    return 3, _map_distinct(column, lambda value: _varint(value % 2**64))


def _map_distinct(column: pa.Array, function: Callable[[int], bytes]) -> pa.Array:
    coded = column.dictionary_encode()
    return pa.array(map(function, coded.dictionary.to_pylist()), pa.binary()).take(coded.indices)


def _map_lengths(column: pa.Array, function: Callable[[int], bytes]) -> pa.Array:
    return _map_distinct(pc.binary_length(column), function)


def _concatenate(*columns: pa.Array | bytes) -> pa.Array:
    return pc.binary_join_element_wise(*columns, b"", null_handling="replace")


def _entry_start(key: bytes, list_number: int, length: int) -> bytes:
    """Return what precedes a value in a map entry: its key, and the nested messages' lengths."""
    start = _field_start(1, length)
    for number in (list_number, 2):
        start = _field_start(number, len(start) + length) + start
    start = _field_start(1, len(key)) + key + start
    return _field_start(1, len(start) + length) + start


def _field_start(number: int, length: int) -> bytes:
    return bytes([number << 3 | 2]) + _varint(length)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
