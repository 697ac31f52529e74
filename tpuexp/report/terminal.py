"""Shows events and results on a terminal, or as plain lines when output is piped."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TextIO

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from tpuexp.core.events import EpochEnded, Event, FoldEnded, Notice, Progress, TrialEnded, listening
from tpuexp.report.formatting import (
    format_duration,
    format_number,
    format_params,
    printable,
    with_spread,
)
from tpuexp.report.progress import ProgressBars, ProgressLines

_MAX_ERROR_LINES = 10
_PIPED_WIDTH = 10_000
STATE_STYLES = {"pruned": "dim", "diverged": "yellow", "infeasible": "yellow", "failed": "red"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # `| head` or a closed terminal must not end a long sweep.
        self.quiet = True
        with suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    """An event listener that prints. It uses `Text`, so that Rich never parses markup."""

    def __init__(self, file: TextIO | None = None) -> None:
        file = file or sys.stdout
        self._is_live = file.isatty() and os.environ.get("TERM") != "dumb"
        width = None if self._is_live else _PIPED_WIDTH
        self._console = _Console(file=file, width=width, force_jupyter=False)
        self._progress = ProgressBars(self._console) if self._is_live else ProgressLines(self.line)
        self._seen_notices: set[str] = set()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._progress.show(event)
        elif isinstance(event, Notice) and event.text not in self._seen_notices:
            self._seen_notices.add(event.text)
            if event.warning:
                self.line(f"Warning: {event.text}", "yellow")
            else:
                self.line(event.text)
        elif isinstance(event, EpochEnded):
            self._epoch(event)
        elif isinstance(event, FoldEnded):
            score, time = format_number(event.value), format_duration(event.seconds)
            self.line(f"Fold {event.fold}/{event.folds}  {event.metric} {score}  {time}", "bold")
        elif isinstance(event, TrialEnded):
            self._trial(event)

    @property
    def width(self) -> int:
        return self._console.width

    def line(self, text: str = "", style: str = "") -> None:
        """Print without wrapping, so that a path or a command can be copied."""
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def paragraph(self, text: str, style: str = "") -> None:
        """Print text that may wrap between words."""
        self._console.print(Text(printable(text), style))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], *, text: int = 1) -> None:
        """Print a table. The first `text` columns are aligned left, and the others right."""
        lines = box.SIMPLE_HEAD if self._is_live else None
        table = Table(box=lines, show_edge=False, pad_edge=False, collapse_padding=self._is_live)
        for position, title in enumerate(header):
            justify: JustifyMethod = "left" if position < text else "right"
            table.add_column(Text(printable(title)), justify=justify, overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        # Rich pads each line to the full width, which is noise in a pipe or a log.
        for segments in self._console.render_lines(table, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._console.print(line)

    def close(self) -> None:
        self._progress.close()

    def _epoch(self, ended: EpochEnded) -> None:
        shown = dict.fromkeys([ended.metric, "loss"])
        scores = "  ".join(f"{name} {format_number(ended.validation[name])}" for name in shown)
        count = f"{ended.epoch:>{len(str(ended.epochs))}}/{ended.epochs}"
        self.line(
            f"Epoch {count}  loss {format_number(ended.train_loss)}  validation {scores}  "
            f"{format_duration(ended.seconds)}{' *' if ended.is_best else ''}"
        )

    def _trial(self, ended: TrialEnded) -> None:
        values = ended.values.items()
        scores = "  ".join(f"{n} {with_spread(v, ended.deviations.get(n))}" for n, v in values)
        params = " ".join(f"{key}={value}" for key, value in format_params(ended.params).items())
        is_plain = ended.reason.startswith("pruned after epoch")
        reason = f"({ended.reason})" if ended.reason and not is_plain else ""
        state = f"{'new best' if ended.is_best else ended.state:<8}"
        time = format_duration(ended.seconds)
        parts = (f"Trial {ended.number:>2}", state, scores, time, reason, params)
        text = "  ".join(filter(None, parts))
        style = "green" if ended.is_best else STATE_STYLES.get(ended.state, "")
        if self._is_live and not reason:
            self._console.print(Text(printable(text), style), no_wrap=True, overflow="ellipsis")
        else:
            self.line(text, style)


@contextmanager
def open_terminal(file: TextIO | None = None) -> Iterator[Terminal]:
    """Yield a terminal that shows all events during the block."""
    with closing(Terminal(file)) as terminal, listening(terminal):
        yield terminal


def print_error(lines: Sequence[str], *, details: str = "") -> None:
    print(printable(details + "\n".join(lines[:_MAX_ERROR_LINES])), file=sys.stderr)
