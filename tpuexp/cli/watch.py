"""`tpuexp watch`."""

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live

from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.report.dashboard import probe_cells, screen, status_lines
from tpuexp.report.monitor import JobMonitor

_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 5.0


def main(arguments: list[str]) -> int:
    parser = Parser("watch", "Follow a run or a sweep live. `tpuexp list probe` lists the probes.")
    parser.add_argument("run", metavar="RUN", help="a run or sweep folder")
    parser.add_argument("--trial", type=int, metavar="N", help="which trial of a sweep to show")
    parser.add_argument("--probe", metavar="NAME", help="print this probe's values and exit")
    parser.add_flag("--json", help="with --probe: print them as JSON")
    parser.add_flag("--once", help="print one screen and exit")
    options = parser.parse(arguments)
    if "://" in options.run:
        raise UserError("watch needs a local folder. For a URL, use `tpuexp report`.")
    if options.json and not options.probe:
        parser.error("--json needs --probe NAME")
    with closing(JobMonitor(Path(options.run).expanduser().absolute(), options.trial)) as job:
        console = Console()
        if options.probe:
            _print_probe(job, options.probe, as_json=options.json)
            return 0
        if options.once:
            job.ask(2)
        elif console.is_terminal and not console.is_dumb_terminal:
            _show_live(job, console)
        else:
            _print_lines(job)
        console.print(screen(job, console.width, console.height - 1, with_keys=False))
    return 0


def _print_probe(job: JobMonitor, name: str, *, as_json: bool) -> None:
    reply = job.probe_once(name)
    if name not in reply["probes"]:
        raise ConfigError.unknown("probe", name, reply["probes"])
    if "error" in reply:
        raise UserError(reply["error"])
    if as_json:
        rows = json.loads(json.dumps(reply["rows"]), parse_constant=lambda _: None)
        print(json.dumps({"step": reply["step"], "rows": rows}))
        return
    with open_terminal() as terminal:
        terminal.line(f"{name}, at step {reply['step']:,}", "bold")
        if reply["rows"]:
            terminal.table(*probe_cells(reply["rows"]))


def _show_live(job: JobMonitor, console: Console) -> None:
    with _keyboard() as read_key, Live(console=console, screen=True, auto_refresh=False) as live:
        while not job.is_over:
            job.ask(0.05)
            live.update(screen(job, *console.size, with_keys=True), refresh=True)
            key = read_key(_POLL_SECONDS)
            if key in ("q", "Q"):
                break
            if key.isdigit() and int(key) <= len(job.probe_names):
                job.choose(["", *job.probe_names][int(key)])
            job.refresh()
    job.choose("")


def _print_lines(job: JobMonitor) -> None:
    with open_terminal() as terminal:
        last, printed_at = "", 0.0
        while not job.is_over:
            job.ask(_POLL_SECONDS)
            line = "; ".join(text for text, _ in status_lines(job))
            if line != last and time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
                terminal.line(line)
                last, printed_at = line, time.monotonic()
            time.sleep(_POLL_SECONDS)
            job.refresh()


@contextmanager
def _keyboard() -> Iterator[Callable[[float], str]]:
    """Yield a function that waits some seconds for a key, and returns it or an empty string."""

    def no_key(seconds: float) -> str:
        time.sleep(seconds)
        return ""

    def key(seconds: float) -> str:
        is_pressed = select.select([sys.stdin], [], [], seconds)[0]
        # A closed terminal reads as empty forever, so that counts as quitting.
        return (os.read(0, 64) or b"q").decode("ascii", "ignore")[:1] if is_pressed else ""

    if sys.platform == "win32" or not sys.stdin.isatty():
        yield no_key
        return
    import termios
    import tty

    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield key
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
