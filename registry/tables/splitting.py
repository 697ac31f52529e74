"""The ways in which a table's rows are split. Each takes a block, and the rows before it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError, UserError

from ..features.vocabulary import canonical
from ..problems.row_splits import Fractions, draw_splits, hash_name, split_boundaries, splits_by_key
from .blocks import Block, as_array
from .parse.values import Converter
from .schema.profile import Survey

Splitter = Callable[[Block, int], Any]

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "0"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "1"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "2"), "test"),
}
_NUMBER_STRATA = 20


def at_random(fractions: Fractions, seed: int) -> Splitter:
    return lambda block, start: draw_splits(start, np.zeros(len(block.table)), fractions, seed)


def stratified(
    column: str, type_name: str, converter: Converter, fractions: Fractions, seed: int
) -> Splitter:
    def split(block: Block, start: int) -> Any:
        if type_name == "number":
            ranks = converter.measures(block, column, "number").argsort(kind="stable").argsort()
            return draw_splits(start, ranks * _NUMBER_STRATA // len(ranks), fractions, seed)
        coded = converter.values(block, column, "category").dictionary_encode()
        return draw_splits(start, coded.indices.fill_null(-1).to_numpy(), fractions, seed)

    return split


def by_time(
    survey: Survey, column: str, type_name: str, converter: Converter, fractions: Fractions
) -> Splitter:
    return _by_key(survey, column, lambda b: converter.measures(b, column, type_name), fractions)


def by_group(survey: Survey, column: str, fractions: Fractions, seed: int) -> Splitter:
    def lots(block: Block) -> Any:
        return _for_each_cell(
            block, column, lambda cell: hash_name(canonical(cell), seed) if cell else np.nan
        )

    return _by_key(survey, column, lots, fractions)


def by_column(column: str, otherwise: Splitter) -> Splitter:
    """`otherwise` draws from the training rows the splits that the column does not name."""

    def split(block: Block, start: int) -> Any:
        named = _for_each_cell(block, column, lambda cell: split_named(cell) or "")
        if (named == "").any():
            row = int((named == "").argmax())
            raise UserError(
                f"'{block.table[column][row].as_py() or ''}' in the column {column}, at "
                f"{block.place(row)}, is not a split.",
                "It takes train, validation or test, or 0, 1 or 2.",
            )
        return np.where(named == "train", otherwise(block, start), named)

    return split


def split_named(cell: str) -> str | None:
    return SPLIT_WORDS.get(canonical(cell).lower())


def _by_key(
    survey: Survey, column: str, keys_of: Callable[[Block], Any], fractions: Fractions
) -> Splitter:
    keys = keys_of(survey.sample_block)
    known = ~np.isnan(keys)
    needed = 1 + sum(share > 0 for share in fractions.values())
    if len(np.unique(keys[known])) < needed:
        raise ConfigError(
            f"The column {column} has too few different values to make {needed} splits by.",
            key="problem.split_column",
        )
    bounds = split_boundaries(keys[known], survey.weights[known], fractions)
    return lambda block, start: splits_by_key(keys_of(block), bounds)


def _for_each_cell(block: Block, column: str, function: Callable[[str], Any]) -> Any:
    coded = as_array(block.table[column]).cast(pa.string()).fill_null("").dictionary_encode()
    return np.array(list(map(function, coded.dictionary.to_pylist())))[coded.indices.to_numpy()]
