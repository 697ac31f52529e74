"""The ways to split a table's rows into training, validation and test."""

from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError, UserError
from tpuexp.typing import Array

from ..features.vocabulary import canonical
from ..problems.rare_classes import DrawnBlock, RareClasses, may_lack_a_class
from ..problems.row_splits import Fractions, draw_splits, hash_name, split_boundaries, splits_by_key
from .blocks import Block, Floats
from .parse.values import ColumnParser
from .schema.profile import TableProfile

Splitter = Callable[[Block, int], Array]
"""Takes a block and the number of rows before it, and returns the split of each row."""
FoldKeys = Callable[[Block], Floats]
"""Takes a block, and returns its `Rows.fold_keys`."""

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "0"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "1"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "2"), "test"),
}
_NUMBER_STRATA = 20


def at_random(fractions: Fractions, seed: int) -> Splitter:
    return lambda block, start: draw_splits(start, np.zeros(len(block.table)), fractions, seed)


def stratified(
    column: str, type_name: str, parser: ColumnParser, fractions: Fractions, seed: int
) -> Splitter:
    def split(block: Block, start: int) -> Array:
        if type_name == "number":
            ranks = parser.floats(block, column, "number").argsort(kind="stable").argsort()
            return draw_splits(start, ranks * _NUMBER_STRATA // len(ranks), fractions, seed)
        coded = parser.values(block, column, "category").dictionary_encode()
        return draw_splits(start, coded.indices.fill_null(-1).to_numpy(), fractions, seed)

    return split


def with_rare_classes(
    draw: Splitter, profile: TableProfile, column: str, parser: ColumnParser, fractions: Fractions
) -> Splitter:
    """Correct a stratified draw, so that every split has each class that has enough rows."""

    def labels_of(block: Block) -> list[str | None]:
        return list(parser.values(block, column, "category").to_pylist())

    def read() -> Iterator[DrawnBlock]:
        starts = accumulate((file.rows for file in profile.files), initial=0)
        for file, first in zip(profile.files, starts, strict=False):
            for block in file.blocks():
                start = first + block.start
                yield DrawnBlock(start, labels_of(block), draw(block, start))

    # A sample of a large table may miss a class. Only the few distinct values are known in full.
    sampled, known = profile.sample.text(column).unique(), profile.stats[column].distinct
    has_all = known is None or len(sampled.drop_null()) >= len(known)
    if has_all and not may_lack_a_class(labels_of(profile.sample), fractions, len(profile.files)):
        return draw
    rare = RareClasses(read, fractions)
    return lambda block, start: rare.corrected(start, draw(block, start))


def by_time(
    profile: TableProfile, column: str, type_name: str, parser: ColumnParser, fractions: Fractions
) -> Splitter:
    return _by_key(profile, column, number_keys(column, type_name, parser), fractions)


def by_group(profile: TableProfile, column: str, fractions: Fractions, seed: int) -> Splitter:
    return _by_key(profile, column, hashed_keys(column, seed), fractions)


def number_keys(column: str, type_name: str, parser: ColumnParser) -> FoldKeys:
    return lambda block: parser.floats(block, column, type_name)


def hashed_keys(column: str, seed: int) -> FoldKeys:
    def hash_cell(cell: str) -> float:
        return hash_name(canonical(cell), seed) if cell else np.nan

    return lambda block: _map_cells(block, column, hash_cell)


def by_column(column: str, fallback: Splitter) -> Splitter:
    """Split as a column says. `fallback` draws the splits that it lacks from the training rows."""

    def split(block: Block, start: int) -> Array:
        named = _map_cells(block, column, parse_split)
        if (named == "").any():
            row = int((named == "").argmax())
            raise UserError(
                f"'{block.text(column)[row].as_py() or ''}' in the column {column}, at "
                f"{block.locate(row)}, is not a split.",
                "It takes train, validation or test, or 0, 1 or 2.",
            )
        return np.where(named == "train", fallback(block, start), named)

    return split


def parse_split(cell: str) -> str:
    """Return the split that a cell names, or the empty string."""
    return _SPLIT_WORDS.get(canonical(cell).lower(), "")


def _by_key(
    profile: TableProfile, column: str, keys_of: FoldKeys, fractions: Fractions
) -> Splitter:
    keys = keys_of(profile.sample)
    known = ~np.isnan(keys)
    needed = 1 + sum(share > 0 for share in fractions.values())
    if len(np.unique(keys[known])) < needed:
        raise ConfigError(
            f"The column {column} has too few different values to make {needed} splits by.",
            key="problem.split_column",
        )
    bounds = split_boundaries(keys[known], profile.sample_weights[known], fractions)
    return lambda block, start: splits_by_key(keys_of(block), bounds)


def _map_cells(block: Block, column: str, function: Callable[[str], object]) -> Array:
    """Apply a function to a column, calling it once for each distinct cell."""
    coded = block.text(column).cast(pa.string()).fill_null("").dictionary_encode()
    results = np.array([function(cell) for cell in coded.dictionary.to_pylist()])
    return np.take(results, np.asarray(coded.indices))
