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
from tpuexp.registry.tables.options import Reading
from tpuexp.registry.tables.parse import columns
from tpuexp.registry.tables.read.locations import find_files
from tpuexp.registry.tables.schema.profile import Survey, survey


@dataclass
class Table:
    found: Survey
    reading: Reading

    @property
    def notices(self):
        return "\n".join(self.found.notices)

    def blocks(self):
        return [block for file in self.found.files for block in file.blocks()]

    def columns(self):
        return pa.concat_tables(block.table for block in self.blocks()).to_pydict()

    def texts(self, column):
        return columns.blanked(
            pa.array(self.columns()[column], pa.string()), self.reading, wide=False
        ).to_pylist()

    def numbers(self, column):
        return self._typed(
            columns.numbers, column, columns.conventions_of(self.found.sample, [column], [])
        )

    def dates(self, column):
        return self._typed(
            columns.dates, column, columns.conventions_of(self.found.sample, [], [column])
        )

    def _typed(self, parse, column, conventions):
        parts = [parse(block, column, self.reading, conventions) for block in self.blocks()]
        return listed(np.concatenate(parts))


def opened(location, expected=(), **keys):
    reading = Reading(**keys)
    return Table(survey(find_files(str(location)), reading, expected), reading)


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
