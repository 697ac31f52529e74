"""Joins what was found in each file into one table."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tpuexp import UserError

from ...problems.row_splits import hash_indices
from ..blocks import Integers
from ..names import match_columns
from ..read.formats import TableFile
from ..read.layout import check_width
from ..read.streams import Visit
from .file_profile import Findings
from .sampling import Sampler
from .tally import MOST_ODD, Tally, more_distinct


class Joiner:
    def __init__(self) -> None:
        self.columns: list[str] = []
        self.notices: list[str] = []
        self.distinct: dict[str, list[str] | None] = {}
        self.odd: dict[str, list[tuple[str, str]] | None] = {}
        self._files: list[TableFile] = []
        self._sampler = Sampler()
        self._all_are_json = True

    def add(self, visit: Visit, findings: Findings) -> None:
        self.notices += findings.notices
        if not findings.rows:
            return
        sources = self._sources(visit.name, findings)
        file = TableFile(visit.path, visit.name, findings.rows, findings.layout, sources)
        for column, source in sources.items():
            self._add_tally(column, findings.tallies[source] if source else Tally(), file)
        self._add_sample(file, findings)
        self._files.append(file)

    def files(self) -> list[TableFile]:
        everything: dict[str, str | None] = dict.fromkeys(self.columns)
        return [replace(file, columns=everything | file.columns) for file in self._files]

    def sample(self) -> tuple[pa.Table, Integers]:
        """The rows, and for each its file's number, its index there and its line."""
        return self._sampler.result()

    def _sources(self, name: str, findings: Findings) -> dict[str, str | None]:
        own = list(findings.tallies)
        sources = {column: column for column in set(own).intersection(self.columns)}
        unmatched = ([c for c in names if c not in sources] for names in (own, self.columns))
        sources |= {column: source for source, column in match_columns(*unmatched).items()}
        used = set(sources.values())
        missing = [column for column in self.columns if column not in sources]
        extra = [column for column in own if column not in used]
        is_json = findings.layout.format.startswith("json")
        if self._files and ((missing and not is_json) or (extra and not self._all_are_json)):
            raise _other_columns(name, self._files[0].name, missing, extra)
        self._all_are_json &= is_json
        self.columns += extra
        check_width(len(self.columns), name)
        sources |= {column: column for column in extra}
        return {column: sources.get(column) for column in self.columns}

    def _add_tally(self, column: str, tally: Tally, file: TableFile) -> None:
        self.distinct[column] = more_distinct(self.distinct.get(column, []), tally.distinct)
        if (known := self.odd.get(column, [])) is None or tally.odd is None:
            self.odd[column] = None
            return
        odd = dict(known)
        for cell, line in tally.odd.items():
            odd.setdefault(cell, file.place(line))
        self.odd[column] = list(odd.items()) if len(odd) <= MOST_ODD else None

    def _add_sample(self, file: TableFile, findings: Findings) -> None:
        # Lots that are evenly spaced give each file its exact share of the sample.
        ranks = hash_indices(findings.labels[:, 0]).argsort().argsort()
        lots = (ranks + hash_indices(np.array([len(self._files)]))) / file.rows
        labels = np.column_stack([np.full(len(ranks), len(self._files)), findings.labels])
        self._sampler.add(file.aligned(findings.sample), lots, labels)


def _other_columns(name: str, first: str, missing: list[str], extra: list[str]) -> UserError:
    return UserError(
        f"{name} does not have the columns of {first}.",
        *([f"It lacks {_some(missing)}."] if missing else []),
        *([f"It also has {_some(extra)}."] if extra else []),
        "The files are read as one table. Pick those that belong to it with a glob, such as"
        " part-*.csv.",
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(name[:60] for name in names[:5]) + more
