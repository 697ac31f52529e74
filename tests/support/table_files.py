"""Saves tables as people do, and reads them as a problem does."""

import csv
import io
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tpuexp import UserError
from tpuexp.registry.tables.blocks import Block
from tpuexp.registry.tables.options import ReadOptions
from tpuexp.registry.tables.parse.columns import Column, Conventions
from tpuexp.registry.tables.parse.missing import mask_missing
from tpuexp.registry.tables.schema.profile import TableProfile, profile_table


@dataclass
class Table:
    profile: TableProfile
    options: ReadOptions

    @property
    def notices(self):
        return "\n".join(self.profile.notices)

    def blocks(self):
        return [block for file in self.profile.files for block in file.blocks()]

    def columns(self):
        blocks = self.blocks()
        return {
            name: [cell for block in blocks for cell in block.text(name).to_pylist()]
            for name in self.profile.columns
        }

    def texts(self, column):
        cells = pa.array(self.columns()[column], pa.string())
        return mask_missing(cells, self.options, numeric=False).to_pylist()

    def numbers(self, column):
        return self._parsed(Column.numbers, column, "number")

    def dates(self, column):
        return self._parsed(Column.dates, column, "date")

    def _parsed(self, parse, column, type_name):
        conventions = Conventions.detect(self.profile.sample, {column: type_name})
        parts = [parse(Column(block, column, self.options, conventions)) for block in self.blocks()]
        return listed(np.concatenate(parts))


def opened(location, expected=(), **keys):
    options = ReadOptions(**keys)
    return Table(profile_table(str(location), options, expected), options)


def read(content, expected=(), **keys):
    return opened(saved(content), expected, **keys)


def saved(content, name="data.csv", folder=None):
    """By default in a new folder, since a file is known by its path, size and time."""
    path = Path(folder or tempfile.mkdtemp(dir="."), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def block_of(separator=",", **columns):
    table = pa.table({name: pa.array(texts, pa.string()) for name, texts in columns.items()})
    return Block(table, separator=separator)


def listed(values):
    return [None if np.isnan(value) else value for value in values.tolist()]


def refusal(action, *arguments, **keys):
    with pytest.raises(UserError) as caught:
        action(*arguments, **keys)
    lines = str(caught.value).splitlines()
    assert len(lines) <= 10
    assert max(map(len, lines)) < 400
    return str(caught.value)


def as_csv(rows, separator=",", newline="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline, **options).writerows(rows)
    return text.getvalue()


def as_parquet(columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    return content.getvalue()


def as_json_lines(records):
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def as_workbook(**sheets):
    import openpyxl

    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(list(row))
    book.save(content)
    return content.getvalue()
