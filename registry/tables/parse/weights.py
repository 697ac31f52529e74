"""Reads the column that `problem.sample_weight` names."""

import numpy as np

from tpuexp import UserError

from ..blocks import Block, Floats, Mask
from ..names import quote
from .columns import NotParsed
from .values import ColumnParser

_RULE = "Each row needs a number that is 0 or more in problem.sample_weight. 0 makes it not count."


def parse_weights(parser: ColumnParser, block: Block, column: str, is_labelled: Mask) -> Floats:
    """Return the weight of each row. A row without a label needs none, and gets 0."""
    try:
        weights = np.where(is_labelled, parser.floats(block, column, "number"), 0.0)
    except NotParsed as error:
        raise UserError(error.args[0], _RULE) from error
    is_wrong = np.isnan(weights) | (weights < 0)
    if is_wrong.any():
        row = int(is_wrong.argmax())
        cell = block.text(column)[row].as_py()
        found = "missing" if cell is None else quote(cell)
        raise UserError(f"The weight {column} is {found} at {block.locate(row)}.", _RULE)
    return weights
