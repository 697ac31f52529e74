"""Turns what a part reads into columns of stored values, a piece at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tpuexp.catalog.feature import Feature, Features, UnusableValue
from tpuexp.catalog.problem import Example, Rows
from tpuexp.core.errors import UserError
from tpuexp.data.shards import ID_KEY, missing_key, record_key, values_per_example

_ARROW_TYPES = {"string": pa.binary(), "int64": pa.int64(), "float32": pa.float32()}
_VALUES_A_PIECE = 2_000_000
_EXAMPLES_A_PIECE = 64  # each may be a whole file, of any size


@dataclass(frozen=True)
class Piece:
    splits: dict[str, Any]
    """A table for each split, with a column for each key of a record."""
    skipped: list[tuple[str, str]]

    @property
    def rows(self) -> int:
        return sum(map(len, self.splits.values())) + len(self.skipped)


def stored_pieces(read: Iterable[Any], split: str, features: Features) -> Iterator[Piece]:
    size = max(_VALUES_A_PIECE // values_per_example(features), 1)
    items = iter(read)
    for item in items:
        if isinstance(item, Example):
            item = _as_rows(list(chain([item], islice(items, min(size, _EXAMPLES_A_PIECE) - 1))))
        for start in range(0, len(item.ids), size):
            yield _stored(_sliced(item, slice(start, start + size)), split, features)


def stored_table(records: list[dict[str, list[Any]]], features: Features) -> Any:
    """The table that a labelled shard's records were written from."""
    types = {ID_KEY: pa.binary()}
    types |= {record_key(name): _ARROW_TYPES[f.stored_as] for name, f in features.all.items()}
    types |= {missing_key(name): pa.int64() for name in features.outputs}
    return pa.table(
        {
            key: pa.array([r.get(key, [None])[0] for r in records], kind)
            for key, kind in types.items()
        }
    )


def _as_rows(examples: list[Example]) -> Rows:
    names = {name for example in examples for name in example.values}
    columns = {name: [example.values.get(name) for example in examples] for name in names}
    return Rows([example.id for example in examples], columns)


def _sliced(rows: Rows, span: slice) -> Rows:
    columns = {name: column[span] for name, column in rows.columns.items()}
    return Rows(rows.ids[span], columns, None if rows.splits is None else rows.splits[span])


def _stored(rows: Rows, default_split: str, features: Features) -> Piece:
    reasons: dict[int, str] = {}
    columns = {ID_KEY: _ids(rows.ids)}
    outputs = [name for name in features.outputs if name in rows.columns]
    for name, feature in features.all.items():
        if name in features.inputs or name in outputs:
            where = f"{name}: " if len(features.inputs) > 1 else ""
            columns[record_key(name)] = stored_column(feature, rows.columns[name], reasons, where)

    count = len(rows.ids)
    splits = np.full(count, default_split) if rows.splits is None else np.asarray(rows.splits)
    blanks = {name: _is_blank(rows.columns[name]) for name in outputs}
    for name, is_blank in blanks.items():
        columns[missing_key(name)] = pa.array(np.ones(count, np.int64), mask=~is_blank)
    if blanks:  # a test example is predicted all the same
        for row in np.flatnonzero(np.all(list(blanks.values()), axis=0) & (splits != "test")):
            reasons.setdefault(int(row), f"its {' and '.join(outputs)} is blank")

    if reasons and default_split == "test" and not features.id_columns:
        first = min(reasons)
        raise UserError(
            f"Cannot use {_shown(columns[ID_KEY][first].as_py())}: {reasons[first]}.",
            "Mend it or leave it blank. Without ids, skipping it would shift the predictions.",
        )
    is_kept = np.ones(count, bool)
    is_kept[list(reasons)] = False
    table = pa.table(columns)
    members = {str(split): is_kept & (splits == split) for split in dict.fromkeys(splits.tolist())}
    return Piece(
        {split: table.filter(is_in) for split, is_in in members.items() if is_in.any()},
        [(_shown(columns[ID_KEY][row].as_py()), reasons[row]) for row in sorted(reasons)],
    )


def stored_column(feature: Feature, values: Any, reasons: dict[int, str], where: str = "") -> Any:
    """`reasons` gets the rows that are unusable."""
    arrow_type = _ARROW_TYPES[feature.stored_as]
    if (stored := feature.store_all(values)) is not None:
        return stored.cast(arrow_type)
    results: list[Any] = []
    for row, value in enumerate(values.to_pylist() if isinstance(values, pa.Array) else values):
        try:
            results.append(feature.store(value))
        except UnusableValue as reason:
            results.append(None)
            reasons.setdefault(row, f"{where}{reason}")
    return pa.array(results, arrow_type)


def _ids(ids: Any) -> Any:
    if isinstance(ids, pa.Array):
        return ids.cast(pa.string()).cast(pa.binary()).fill_null(b"")
    return pa.array([str(name).encode(errors="backslashreplace") for name in ids], pa.binary())


def _is_blank(values: Any) -> Any:
    if isinstance(values, pa.Array):
        return values.is_null().to_numpy(zero_copy_only=False)
    return np.array([value is None for value in values], bool)


def _shown(stored_id: bytes) -> str:
    return stored_id.decode().replace(Features.id_separator, " ")
