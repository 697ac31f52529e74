"""Turns cells into the values that each feature type takes, for files and for serving requests."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from tpuexp import Features, InputFeature, OutputFeature, UnusableValue, UserError
from tpuexp.typing import Tensor

from ..blocks import SPACE, Block, Floats
from ..column_types import holds_strings, is_list
from ..formatting import format_value
from ..media_files import MediaFolder
from ..options import ReadOptions
from .columns import Column, Conventions
from .lists import LIST_TYPES, StringOps, as_lists_for
from .missing import ascii_lower, marker_lookalikes, mask_missing, missing_markers

NUMERIC_TYPES = ("number", "date")
CLASS_TYPES = ("binary", "category")
MEDIA_TYPES = ("image", "audio")
# A message may well be "?" or "NA".
_PROSE_TYPES = ("text", "pretrained_text", "tokens", "pretrained_tokens")


@dataclass(frozen=True)
class ColumnParser:
    """Parses the columns of any file in the way that the training data was parsed."""

    options: ReadOptions
    conventions: Conventions
    """Those of the training data, for cells that their own file leaves ambiguous."""
    media: MediaFolder | None = None
    numeric_classes: Sequence[str] = ()
    """Columns whose classes are numbers. Among those, a dash or `missing` is a missing value."""
    literals: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that were typed strings in training, each with its values such as `NA`."""
    lists: Mapping[str, InputFeature | OutputFeature] = field(default_factory=dict)
    """The features whose text may spell a list in any usual way."""

    @classmethod
    def of(
        cls, features: Features, options: ReadOptions, media: MediaFolder | None = None
    ) -> "ColumnParser":
        """Return the parser for the notes that were saved with the features."""
        notes = features.notes
        return cls(
            options,
            Conventions(**notes["conventions"]),
            media,
            numeric_classes=notes.get("numeric_classes", ()),
            literals=notes.get("literals", {}),
            lists={name: f for name, f in features.all.items() if _takes_lists(options, f)},
        )

    def values(self, block: Block, column: str, type_name: str) -> pa.Array:
        """Return a column for a feature of this type. Paths of media come as a list."""
        if type_name in NUMERIC_TYPES:
            return pa.array(self.floats(block, column, type_name), from_pandas=True)
        cells = block.text(column)
        if type_name not in _PROSE_TYPES:
            cells = self._without_markers(cells, block, column)
        if type_name in MEDIA_TYPES and cells.type == pa.string():
            assert self.media
            return [self.media.path(c, type_name) if c else None for c in cells.to_pylist()]
        if is_list(block.types.get(column)):  # only here is a missing set not an empty one
            return cells
        if type_name in LIST_TYPES and column in self.lists and cells.type == pa.string():
            cells = as_lists_for(self.lists[column], cells)
        return cells.fill_null("") if type_name == "set" else cells

    def _without_markers(self, cells: pa.Array, block: Block, column: str) -> pa.Array:
        """Mask what training masked. Typed strings stay as they are, if those of training did."""
        literals = self.literals.get(column, ())
        if column in self.literals and holds_strings(block.types.get(column)):
            literals = marker_lookalikes(cells)
        cells = mask_missing(cells, self.options, numeric=False, literals=literals)
        if column in self.numeric_classes:
            cells = mask_missing(cells, self.options, numeric=True, literals=literals)
        return cells

    def floats(self, block: Block, column: str, type_name: str) -> Floats:
        cells = Column(block, column, self.options, self.conventions)
        return cells.dates() if type_name == "date" else cells.numbers()


def clean_value(options: ReadOptions, features: Features, name: str, value: object) -> object:
    """Parse one value of a request. It is parsed alone, so that no request can affect another."""
    if isinstance(value, float) and options.blanks:
        markers, _ = missing_markers(options, numeric=True)
        return None if format_value(value) in markers else value
    if not isinstance(value, str):
        return value
    cell = value.strip(SPACE)
    if features.inputs[name].base_type in NUMERIC_TYPES:
        return _parse_float(options, features, name, cell)
    markers, exceptions = _markers_of(options, features, name)
    if ascii_lower(cell) in markers and cell not in exceptions:
        return None
    if _takes_lists(options, feature := features.inputs[name]):
        return as_lists_for(feature, pa.array([cell]))[0].as_py()
    return cell


def clean_in_graph(options: ReadOptions, features: Features, name: str, raw: Tensor) -> Tensor:
    """Strip spaces and mask missing values with TensorFlow ops, for a SavedModel's batch."""
    import tensorflow as tf

    def is_in(values: tf.Tensor, choices: Sequence[object]) -> tf.Tensor:
        return tf.reduce_any(values[:, None] == tf.constant(choices, values.dtype), axis=1)

    raw_type = features.inputs[name].raw_type
    if raw_type == "number" and (numbers := _numeric_markers(options)):
        return tf.where(is_in(raw, numbers), tf.constant(math.nan, raw.dtype), raw)
    if raw_type not in ("text", "items"):
        return raw
    cells = tf.strings.regex_replace(raw, f"^[{SPACE}]+|[{SPACE}]+$", "")
    markers, exceptions = _markers_of(options, features, name)
    cells = tf.where(is_in(tf.strings.lower(cells), markers) & ~is_in(cells, exceptions), "", cells)
    if _takes_lists(options, feature := features.inputs[name]):
        ops = StringOps(tf.strings.regex_replace, tf.strings.regex_full_match, tf.where)
        return as_lists_for(feature, cells, ops)
    return cells


def _takes_lists(options: ReadOptions, feature: InputFeature | OutputFeature) -> bool:
    return options.data_rules >= 2 and feature.base_type in LIST_TYPES


def _markers_of(options: ReadOptions, features: Features, name: str) -> tuple[list[str], list[str]]:
    kind = features.inputs[name].base_type
    numeric = kind == "date" or name in features.notes.get("numeric_classes", ())
    if kind in _PROSE_TYPES:
        return [""], []
    literals = features.notes.get("literals", {}).get(name, ())
    return missing_markers(options, numeric=numeric, literals=literals)


def _numeric_markers(options: ReadOptions) -> list[float]:
    numbers = []
    for cell in options.blanks:
        with suppress(ValueError):
            numbers.append(float(cell))
    return numbers


def _parse_float(options: ReadOptions, features: Features, name: str, cell: str) -> float | None:
    block = Block(pa.table({name: pa.array([cell or None], pa.string())}))
    kind = features.inputs[name].base_type
    try:
        (value,) = ColumnParser.of(features, options).floats(block, name, kind)
    except UserError as error:
        example = "a JSON number" if kind == "number" else "a date such as 2025-12-31"
        raise UnusableValue(f"{cell[:40]!r} is not clearly a {kind}; send {example}") from error
    return None if math.isnan(value) else float(value)
