"""Turns a block's cells into the values that each feature type takes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tpuexp
from tpuexp import Features

from ..blocks import Block, as_array
from ..options import Reading
from ..schema.profile import Survey
from .columns import Conventions, blanked, conventions_of, dates, numbers

MEDIA_TYPES = ("image", "audio")
PROSE_TYPES = ("text", "pretrained_text")  # a message may well be "?" or "NA"


@dataclass(frozen=True)
class Converter:
    reading: Reading
    conventions: Conventions
    """Those of the training data, for cells that their own file leaves in doubt."""
    media_root: Path | None = None
    numeric_classes: Sequence[str] = ()
    """Columns whose classes are numbers. Among those, a dash or `missing` is a blank."""

    def values(self, block: Block, column: str, type_name: str) -> Any:
        if type_name in ("number", "date"):
            return pa.array(self.measures(block, column, type_name), from_pandas=True)
        cells = as_array(block.table[column])
        if type_name not in PROSE_TYPES:
            cells = blanked(cells, self.reading, wide=False)
        if column in self.numeric_classes:
            cells = blanked(cells, self.reading, wide=True)
        if type_name in MEDIA_TYPES and cells.type == pa.string():
            return [cell and self.path(cell) for cell in cells.to_pylist()]
        return cells.fill_null("") if type_name == "set" else cells

    def measures(self, block: Block, column: str, type_name: str) -> Any:
        read = dates if type_name == "date" else numbers
        return read(block, column, self.reading, self.conventions)

    def path(self, cell: str) -> Path:
        assert self.media_root is not None
        if "://" in cell:
            return tpuexp.path_or_url(cell)
        return self.media_root / cell.replace("\\", "/")


def conventions_shown(survey: Survey, types: Mapping[str, str]) -> dict[str, Any]:
    of_type = ([n for n, kind in types.items() if kind == wanted] for wanted in ("number", "date"))
    return asdict(conventions_of(survey.sample, *of_type))


def ids_of(block: Block, columns: Sequence[str], start: int) -> Any:
    """Without id columns, a row's number. It only names the row if it is skipped."""
    if not columns:
        rows = pa.array(np.arange(start + 1, start + 1 + len(block.table))).cast(pa.string())
        return pc.binary_join_element_wise("row", rows, " ")
    cells = (as_array(block.table[name]).cast(pa.string()).fill_null("") for name in columns)
    return pc.binary_join_element_wise(*cells, Features.id_separator)
