"""Shows the progress of running tasks, with an estimate of the time left."""

import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskID, TextColumn
from rich.progress import Progress as RichProgress
from rich.table import Column

from tpuexp.core.events import Progress
from tpuexp.report.formatting import format_duration, printable

_SECONDS_BETWEEN_LINES = 10


class _Clock:
    """Estimates the time left from the mean rate. Rich looks back only 30 s, less than a trial."""

    def __init__(self, progress: Progress) -> None:
        self.started = self.printed_at = time.monotonic()
        self._marks = [(self.started, progress.done)]
        """The time and the amount done: at the start, after the first step and after the latest."""

    def tick(self, progress: Progress) -> None:
        if progress.done > self._marks[-1][1]:
            self._marks[2:] = [(time.monotonic(), progress.done)]

    def _seconds_left(self, progress: Progress) -> float | None:
        if not progress.total or len(self._marks) < 2:
            return None
        # The first step pays for tracing and caching, so it counts only until there is another.
        (since, done_then), (until, done) = self._marks[-2:]
        left = (progress.total - done) * (until - since) / (done - done_then)
        return max(left - (time.monotonic() - until), 0)

    def status(self, progress: Progress) -> str:
        def amount(value: float) -> str:
            return f"{value / 1e6:,.1f}" if progress.unit == "bytes" else f"{value:,.0f}"

        unit = "MB" if progress.unit == "bytes" else progress.unit
        total = f"/{amount(progress.total)}" if progress.total else ""
        parts = [f"{amount(progress.done)}{total} {unit}" if unit else "", progress.detail]
        if progress.ended:
            parts.append(f"in {format_duration(time.monotonic() - self.started)}")
        elif left := self._seconds_left(progress):
            parts.append(f"ETA {format_duration(left)}")
        return printable(", ".join(filter(None, parts)))


class ProgressBars:
    """Live bars, for a terminal."""

    def __init__(self, console: Console) -> None:
        one_line = Column(no_wrap=True, overflow="ellipsis")
        self._display = RichProgress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=one_line),
            BarColumn(bar_width=16 if console.width < 100 else 32),
            TextColumn(
                "{task.fields[status]}", style="dim", markup=False, table_column=one_line.copy()
            ),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._tasks: dict[str, tuple[TaskID, _Clock]] = {}

    def show(self, progress: Progress) -> None:
        if progress.label not in self._tasks:
            self._display.start()
            title = printable(progress.label)
            task = self._display.add_task(title, total=progress.total, status="")
            self._tasks[progress.label] = task, _Clock(progress)
        task, clock = self._tasks[progress.label]
        clock.tick(progress)
        self._display.update(task, completed=progress.done, status=clock.status(progress))
        if progress.ended:
            self._display.remove_task(self._tasks.pop(progress.label)[0])
            if not self._tasks:
                self.close()

    def close(self) -> None:
        self._display.stop()


class ProgressLines:
    """An occasional line, for a log or a pipe."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._clocks: dict[str, _Clock] = {}

    def show(self, progress: Progress) -> None:
        now, label = time.monotonic(), progress.label
        clock = self._clocks.setdefault(label, _Clock(progress))
        clock.tick(progress)
        is_due = now - clock.printed_at >= _SECONDS_BETWEEN_LINES
        if progress.ended:
            del self._clocks[label]
            # Epochs and trials get a line of their own when they end.
            was_slow = progress.unit == "examples" and now - clock.started >= 1
            is_due = was_slow or progress.unit == "bytes"
        if is_due:
            self._write(": ".join(filter(None, (label, clock.status(progress)))))
            clock.printed_at = now

    def close(self) -> None:
        pass
