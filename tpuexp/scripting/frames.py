"""Converts between Arrow and data frames. It imports neither pandas nor Polars unless asked to."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from tpuexp.core.errors import UserError, first_line

Frame = Any
"""A pandas or Polars data frame, or an Arrow table. Both libraries are optional."""

_NOT_CONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)


def to_arrow(data: Frame, ids: Sequence[str] = ()) -> pa.Table:
    """Return a frame, a dict of columns or a list of rows as a table that Parquet can hold.

    `ids` are the id columns of a trained run. An index with no name may stand in for one.
    """
    try:
        names, columns = [], []
        for name, values in _columns(data, ids):
            names.append(str(name))
            columns.append(_as_array(values))
        return pa.table(columns, names=names)
    except (*_NOT_CONVERTIBLE, AttributeError) as error:
        raise UserError(
            f"Cannot read this {type(data).__name__} as a table: {first_line(error)}",
            "Give a path, a data frame, or a list with a dict for each row.",
        ) from error


def index_columns(data: Frame) -> list[str]:
    """Return the names in a pandas index that tells the rows apart, unless it holds times."""
    if not _is_from("pandas", data) or not data.index.is_unique:
        return []
    return [str(name) for name, level in _index_levels(data, ()) if level.dtype.kind != "M"]


def from_arrow(predictions: pa.Table, like: object) -> Frame:
    """Return the same kind of frame as `like`. For any other data, that is pandas, or Polars."""
    if isinstance(like, pa.Table):
        return predictions
    for library in ["polars"] if _is_from("polars", like) else ["pandas", "polars"]:
        with suppress(ImportError):
            module = import_module(library)
            return (
                predictions.to_pandas() if library == "pandas" else module.from_arrow(predictions)
            )
    raise UserError("frame=True needs pandas or Polars.", "Install one: pip install pandas")


def beside(predictions: pa.Table, data: Frame, rows: pa.Table, ids: Sequence[str]) -> Frame:
    """Return a prediction for each row of `data` as a frame, with the data's own ids and index.

    `rows` is the data as `to_arrow` gave it.
    """
    own = {name: at for name in ids if (at := _position(name, rows.column_names)) is not None}
    if not _is_from("pandas", data):
        columns = {name: rows.column(at) for name, at in own.items()}
        columns |= dict(zip(predictions.column_names, predictions.columns, strict=True))
        return from_arrow(pa.table(columns), data)
    frame = predictions.to_pandas().set_axis(data.index)
    for name in frame.columns:  # the same categories in the same order, so that they compare
        if (at := _position(name, list(map(str, data.columns)))) is not None:
            categories = getattr(data.dtypes.iloc[at], "categories", None)
            if categories is not None and frame[name].dropna().isin(categories).all():
                frame[name] = frame[name].astype(object).astype(data.dtypes.iloc[at])
    for name, at in reversed(own.items()):
        if at < data.shape[1]:  # the others are in the index
            frame.insert(0, name, data.iloc[:, at].array)
    return frame


def _columns(data: Frame, ids: Sequence[str]) -> Iterator[tuple[object, Any]]:
    if _is_from("pandas", data):
        yield from data.items()
        yield from _index_levels(data, ids)
    elif _is_from("polars", data):
        for series in data.lazy().collect().iter_columns():
            yield series.name, _polars_values(series)
    elif isinstance(data, list):  # pyarrow would take its columns from the first row alone
        for name in dict.fromkeys(name for row in data for name in row):
            yield name, [row.get(name) for row in data]
    elif isinstance(data, Mapping):
        yield from data.items()
    else:
        table = pa.table(data)
        yield from zip(table.column_names, table.columns, strict=True)


def _polars_values(series: Any) -> pa.Array | list[object]:
    if series.dtype != sys.modules["polars"].Object:
        with suppress(pa.ArrowInvalid):  # Arrow lacks a few of its types, such as Int128
            return series.to_arrow()
    return list(series.to_list())


def _index_levels(data: Frame, ids: Sequence[str]) -> Iterator[tuple[object, Any]]:
    """Yield the levels of a pandas index that hold data. Integers with no name only count rows."""
    index, columns = data.index, list(map(str, data.columns))
    lacking = [name for name in ids if _position(name, columns) is None]
    for number, name in enumerate(index.names):
        level = index.get_level_values(number)
        if name is None and index.nlevels == 1 and level.dtype.kind not in "iu":
            usual = "time" if level.dtype.kind == "M" else "index"
            name = lacking[0] if len(lacking) == 1 else usual
        if name is not None and str(name) not in columns:
            yield name, level.to_series()


def _as_array(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a column. One of mixed types becomes text, since it may well be unused."""
    dtype = str(getattr(values, "dtype", ""))
    if dtype.startswith("period"):
        values = values.dt.to_timestamp()
    elif dtype.startswith("Sparse"):
        values = values.sparse.to_dense()
    is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
    with suppress(*_NOT_CONVERTIBLE):
        array = values if is_arrow else pa.array(values, from_pandas=True)
        if not pa.types.is_primitive(array.type):
            parquet.write_table(pa.table({"column": array[:1]}), pa.BufferOutputStream())
        return array
    cells = values.to_pylist() if is_arrow else values
    texts = pa.array([None if _is_missing(cell) else str(cell) for cell in cells], pa.string())
    return texts.dictionary_encode() if dtype == "category" else texts


def _is_missing(cell: object) -> bool:
    with suppress(*_NOT_CONVERTIBLE):
        return not pa.scalar(cell, from_pandas=True).is_valid
    return False


def _position(name: str, columns: Sequence[str]) -> int | None:
    """Find a column as the table problem does, by its name or else without case and spacing."""
    for spell in (str, lambda text: re.sub(r"[\W_]", "", text).casefold()):
        if spell(name) in (spelled := list(map(spell, columns))):
            return spelled.index(spell(name))
    return None


def _is_from(library: str, data: Frame) -> bool:
    module = sys.modules.get(library)
    kinds = tuple(
        getattr(module, name) for name in ("DataFrame", "LazyFrame") if hasattr(module, name)
    )
    return isinstance(data, kinds)
