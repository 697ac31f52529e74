"""Writes predictions with the columns and the row order of a competition's sample submission."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from tpuexp.catalog.feature import Features
from tpuexp.catalog.names import same_name
from tpuexp.core.errors import UserError, some
from tpuexp.core.events import notify
from tpuexp.data.cache import path_or_url

Row = Sequence[object]

_FRACTION = re.compile(r"0?\.\d*[1-9]\d*|[1-9][.\d]*[eE]-\d+")
_MAX_MISSING_SHARE = 0.05


@dataclass(frozen=True)
class SampleSubmission:
    name: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def read(cls, location: str) -> "SampleSubmission":
        path = path_or_url(location)
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                header, *rows = [row for row in csv.reader(file) if "".join(row).strip()] or [[]]
        except (OSError, UnicodeError, csv.Error) as error:
            cause = getattr(error, "strerror", None) or "it is not a CSV file in UTF-8"
            raise UserError(f"Cannot read the sample submission {location}: {cause}.") from error
        is_named = len(header) > 1 and all(header[1:])  # a title line has empty cells
        if not (is_named and rows) or any(len(row) != len(header) for row in rows):
            raise UserError(
                f"{path.name} is no sample submission.",
                "That has a header, and rows of an id and predictions with commas between them.",
            )
        return cls(path.name, header, rows)

    def arrange(
        self, predictions: Iterable[Row], features: Features, *, probabilities: bool
    ) -> Iterator[Row]:
        """`predictions` start with their header, and must have the columns of probabilities."""
        rows = iter(predictions)
        columns = list(map(str, next(rows)))
        ids = self._id_places(features.id_columns)
        sources = {
            place: columns.index(self._source(place, len(ids), columns, features, probabilities))
            for place in range(len(self.header))
            if place not in ids
        }
        found = self._matching(list(rows), ids, has_ids=bool(features.id_columns))
        yield self.header
        for cells, row in zip(self.rows, found, strict=True):
            yield [row[sources[i]] if row and i in sources else c for i, c in enumerate(cells)]

    def _id_places(self, id_columns: Sequence[str]) -> list[int]:
        names = [same_name(name, self.header) for name in id_columns]
        if len(names) > 1 and None in names:
            raise UserError(f"{self.name} lacks one of the id columns {some(list(id_columns))}.")
        return [self.header.index(name) for name in names if name] or [0]

    def _source(
        self, place: int, ids: int, columns: list[str], features: Features, probabilities: bool
    ) -> str:
        """Return the column of the predictions that goes into this one of the sample."""
        wanted, outputs = self.header[place].strip(), list(features.outputs)
        classes = [column for column in columns if "probability_" in column]
        output = same_name(wanted, outputs)
        if not output and (column := same_name(f"probability_{wanted}", classes)):
            return column
        if not output and len(outputs) == len(self.header) - ids == 1:
            output = outputs[0]
        if not output:
            raise UserError(
                f"{self.name} has the column {wanted}, which is no target and no class of the run.",
                f"The run predicts {some(outputs)}.",
            )
        counts = features.outputs[output].class_counts()
        has_fractions = any(_FRACTION.fullmatch(row[place].strip()) for row in self.rows)
        if len(counts) == 2 and (probabilities or has_fractions):
            notify(f"The column {wanted} holds the probability of {counts[1][0]}.")
            return features.metric_name(output, f"probability_{counts[1][0]}")
        if probabilities and counts:
            raise UserError(f"{self.name} has no column for each class, to hold its probability.")
        return output

    def _matching(self, rows: list[Row], ids: list[int], *, has_ids: bool) -> Sequence[Row | None]:
        """Return the prediction for each row of the sample."""
        if not has_ids:
            if len(rows) != len(self.rows):
                raise UserError(
                    f"{self.name} has {len(self.rows):,} rows, and the data {len(rows):,}.",
                    "The data has no ids, so they must have the same rows in the same order.",
                )
            notify(f"The data has no ids, so its rows are taken to be in the order of {self.name}.")
            return rows
        spellings: tuple[Callable[[str], str], ...] = (str.strip, _bare_id)
        for spelled in spellings:
            by_id = {tuple(spelled(str(cell)) for cell in row[: len(ids)]): row for row in rows}
            wanted = [tuple(spelled(cells[place]) for place in ids) for cells in self.rows]
            if len(by_id) < len(rows):
                raise UserError(f"The data repeats an id, so its rows cannot follow {self.name}.")
            missing = [" ".join(key) for key in wanted if key not in by_id]
            if len(missing) < len(wanted):
                break
        lack = f"{len(missing):,} of the {len(wanted):,} ids in {self.name} have no prediction"
        if len(missing) > max(_MAX_MISSING_SHARE * len(wanted), 1) or len(missing) == len(wanted):
            raise UserError(f"{lack}: {some(missing)}.", "Give the data that those ids belong to.")
        if missing:  # one unreadable photo should not cost the whole submission
            notify(
                f"{lack}, and keep the values that they have there: {some(missing)}", warning=True
            )
        if unwanted := len(by_id.keys() - set(wanted)):
            notify(f"Left out {unwanted:,} predictions, whose ids {self.name} lacks.", warning=True)
        return [by_id.get(key) for key in wanted]


def _bare_id(cell: str) -> str:
    """A folder's photo is named test/007.jpg, where a sample may have 7."""
    stem = PurePosixPath(cell.strip()).stem
    return stem.lstrip("0") or "0" if stem.isdigit() else stem
