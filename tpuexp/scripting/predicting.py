"""Brings a path, a data frame or a list of rows to a trained run, and its predictions back."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp.core.events import Event, Notice, listening
from tpuexp.data.budget import in_use
from tpuexp.deploy import inference
from tpuexp.deploy.run_data import members_for
from tpuexp.report.formatting import printable
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run

if TYPE_CHECKING:
    import pyarrow as pa

    from tpuexp.scripting.frames import Frame

_ROW = "tpuexp row"


@dataclass
class Request:
    """The arguments of `predict` or `evaluate`. Arrow loads late, so that `load` stays quick."""

    folder: Path
    data: object
    split: str
    average: int
    trainer: str | None
    query: str | None

    @contextmanager
    def members(
        self, *, labelled: bool, numbered: bool = False
    ) -> Iterator[list[inference.Member]]:
        """Open the models with the data. With `numbered`, each row's id is its position."""
        trainer = {"name": self.trainer} if self.trainer else {}
        options = partial(members_for, labelled=labelled, average=self.average, trainer=trainer)
        reading = {} if self.query is None else {"query": self.query}
        with in_use(), listening(self._report):
            if self.data is None or isinstance(self.data, str | os.PathLike):
                path = None if self.data is None else os.fspath(self.data)
                yield options(str(self.folder), path, self.split, reading=reading)
                return
            from pyarrow import parquet

            rows = self._rows.append_column(_ROW, self._positions()) if numbered else self._rows
            # A frame's relative paths start in the working directory, not in the file's folder.
            has_no_root = self._run.experiment().problem.to_config().get("media_root", "") is None
            reading |= {"media_root": str(Path.cwd())} if has_no_root else {}
            with tempfile.TemporaryDirectory() as folder:
                parquet.write_table(rows, file := str(Path(folder, "rows.parquet")))
                ids = (_ROW,) if numbered else None
                yield options(str(self.folder), file, self.split, reading=reading, ids=ids)

    def frame(self, *, probabilities: bool, long: bool) -> "Frame":
        import pyarrow as pa
        import pyarrow.compute as pc

        from tpuexp.scripting import frames

        is_in_memory = not (self.data is None or isinstance(self.data, str | os.PathLike))
        numbered = is_in_memory and self._run.experiment().problem.has_example_per_row
        with self.members(labelled=False, numbered=numbered) as members:
            batches = inference.typed_predictions(members, probabilities=probabilities, long=long)
            table = pa.Table.from_batches(batches)
        if not numbered:
            return frames.from_arrow(table, like=self.data)
        # A row that was skipped, for an unreadable photo, keeps its place and gets nulls.
        table = table.drop_columns(_ROW).take(pc.index_in(self._positions(), table[_ROW]))
        return frames.beside(table, self.data, self._rows, self._run.features().id_columns)

    @cached_property
    def _run(self) -> RunFolder:
        return open_run(self.folder)

    @cached_property
    def _rows(self) -> "pa.Table":
        from tpuexp.scripting.frames import to_arrow

        return to_arrow(self.data, self._run.features().id_columns)

    def _positions(self) -> "pa.Array":
        import pyarrow as pa

        return pa.array(range(len(self._rows)), pa.int64())

    def _report(self, event: Event) -> None:
        """Give warnings. Other notices are shown only for a URL or query, which may be billed."""
        is_remote = self.query is not None or (isinstance(self.data, str) and "://" in self.data)
        if isinstance(event, Notice) and event.warning:
            warnings.warn(event.text, stacklevel=2)
        elif isinstance(event, Notice) and is_remote:
            print(printable(event.text), file=sys.stderr)
