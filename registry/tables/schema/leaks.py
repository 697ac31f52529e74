"""Finds an input that gives the target away."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ...problems.row_splits import hash_indices
from ..blocks import Block
from ..parse.values import Converter

_FEWEST_ROWS = 30
_MOST_ROWS = 5000
_MOST_UNEXPLAINED = 0.01
_MEASURES = ("number", "date")
_CLASSES = ("binary", "category")


def leak_warnings(
    sample: Block, converter: Converter, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> Iterator[str]:
    rows = np.argsort(hash_indices(np.arange(len(sample.table))))[:_MOST_ROWS]

    def keys(name: str, type_name: str) -> Any:
        if type_name in _MEASURES:
            return converter.measures(sample, name, type_name)[rows]
        codes = converter.values(sample, name, "category").dictionary_encode().indices
        return codes.cast(pa.float64()).to_numpy(zero_copy_only=False)[rows]

    targets = {n: keys(n, kind) for n, kind in outputs.items() if kind in (*_CLASSES, "number")}
    for name, kind in inputs.items():
        if not targets or kind not in (*_MEASURES, *_CLASSES):
            continue
        column = keys(name, kind)
        for output, target in targets.items():
            known = ~np.isnan(target)
            is_ordered, is_class = kind in _MEASURES, outputs[output] in _CLASSES
            if gives_away(column[known], target[known], is_ordered=is_ordered, is_class=is_class):
                yield (
                    f"The column {name} alone gives {output} away. If it will not be known when "
                    f'you predict, leave it out: "problem.ignore=[{name}]"'
                )


def gives_away(column: Any, target: Any, *, is_ordered: bool, is_class: bool) -> bool:
    """Whether rows that are alike in the column nearly always agree on the target.

    The rows must come in random order. A blank counts as a value, since it may be the telling one.
    """
    if len(target) < _FEWEST_ROWS or target.min() == target.max():
        return False
    column = np.nan_to_num(column, nan=np.inf, posinf=np.inf)
    order = np.argsort(column, kind="stable")
    column, target = column[order], target[order]
    is_tie = column[1:] == column[:-1]
    if is_tie.mean() < 0.5 and not is_ordered:
        return False
    pairs = is_tie if is_tie.mean() >= 0.5 else np.ones(len(is_tie), bool)
    steps, paired = np.diff(target)[pairs], target[1:][pairs]
    if not is_class:
        return bool(np.mean(steps**2) < _MOST_UNEXPLAINED * 2 * np.var(paired))
    counts = np.unique(paired, return_counts=True)[1]
    by_chance = len(steps) * (1 - np.sum((counts / counts.sum()) ** 2))
    # Along a threshold's two sides the class changes once, however telling the column is.
    changes = np.count_nonzero(steps) - (0 if pairs is is_tie else len(counts) - 1)
    is_clear = by_chance >= _FEWEST_ROWS / 3 and 2 * len(counts) <= len(steps)
    return bool(is_clear and changes <= _MOST_UNEXPLAINED * by_chance)
