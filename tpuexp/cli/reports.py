"""`tpuexp report` and `watch`, which show a finished or a running job."""

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live

from tpuexp.cli.arguments import Parser
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError, disk_full
from tpuexp.report.dashboard import probe_cells, screen, status_lines
from tpuexp.report.monitor import JobMonitor
from tpuexp.report.page.render import advice_for, is_report, render_folder, render_page
from tpuexp.report.summaries import display_path, show_advice
from tpuexp.report.terminal import open_terminal
from tpuexp.runs.folder import Folder, readable_folder
from tpuexp.runs.overwriting import check_destination, inputs_in
from tpuexp.runs.summary import Summary, summaries_under

_POLL_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 5.0


def report(parser: Parser, arguments: list[str]) -> None:
    """Write the report of a run or a sweep, or compare several, or all that a folder holds."""
    runs = "run or sweep folders, or folders that hold them"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=runs)
    default = "default: RUN/report.html, or ./report.html for several runs or a URL"
    parser.add_argument("-o", "--output", metavar="FILE", help=default)
    options = parser.parse(arguments)
    folders = list(dict.fromkeys(map(readable_folder, options.runs)))
    home = folders[0] if len(folders) == 1 and "://" not in options.runs[0] else Path.cwd()
    file = Path(options.output).expanduser().absolute() if options.output else home / "report.html"
    if held := _runs_held_in(folders):
        page = render_folder(held, file)
        # Reading a config in full is slow, and runs with the same paths have the same inputs.
        guarded = list({_paths_of(run): run.path for run in held}.values())
    else:
        page, guarded = render_page(folders), folders
    if file.exists() and not is_report(file):
        raise UserError(f"{file} is not a report, and would be overwritten.", "Choose another -o.")
    check_destination(file, [given for folder in guarded for given in inputs_in(folder)])
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(file, page)
    except OSError as error:
        cause = f"Cannot write {file}: {error.strerror}."
        raise disk_full(error) or UserError(cause, "Choose another file with -o FILE.") from error
    with open_terminal() as terminal:
        if len(folders) == 1 and not held:
            show_advice(terminal, advice_for(folders[0]))
        terminal.line(f"Wrote {display_path(file)}", "bold")


def _runs_held_in(folders: Sequence[Path]) -> list[Summary]:
    """Return the runs in and among the folders, or none if each is itself a run or a sweep."""
    parents = [path for path in folders if path.is_dir() and not Folder(path).is_started]
    if not parents:
        return []
    with open_terminal(sys.stderr):
        found = {path: list(summaries_under(path)) for path in folders}
    if empty := [path for path in folders if not found[path]]:
        raise UserError(f"{empty[0]} is not a run or sweep folder, and holds none.")
    return list({run.path: run for runs in found.values() for run in runs}.values())


def _paths_of(run: Summary) -> frozenset[str]:
    texts = (value for value in run.config.values() if isinstance(value, str))
    return frozenset(filter(os.path.isabs, texts))


def watch(parser: Parser, arguments: list[str]) -> None:
    """Follow a run or a sweep live. `tpuexp list probe` lists the probes."""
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
            return
        if options.once:
            job.ask(seconds=2)
        elif console.is_terminal and not console.is_dumb_terminal:
            _show_live(job, console)
        else:
            _print_lines(job)
        console.print(screen(job, console.width, console.height - 1, with_keys=False))


def _print_probe(job: JobMonitor, name: str, *, as_json: bool) -> None:
    reply = job.probe_once(name)
    if name not in reply["probes"]:
        raise ConfigError.unknown("probe", name, reply["probes"])
    if "error" in reply:
        raise UserError(reply["error"])
    if as_json:
        rows = json.loads(json.dumps(reply["rows"]), parse_constant=lambda _: None)  # NaN is null
        print(json.dumps({"step": reply["step"], "rows": rows}))
        return
    with open_terminal() as terminal:
        terminal.line(f"{name}, at step {reply['step']:,}", "bold")
        if reply["rows"]:
            terminal.table(*probe_cells(reply["rows"]))


def _show_live(job: JobMonitor, console: Console) -> None:
    with _keyboard() as read_key, Live(console=console, screen=True, auto_refresh=False) as live:
        while not job.is_over:
            job.ask(seconds=0.05)
            live.update(screen(job, *console.size, with_keys=True), refresh=True)
            key = read_key(_POLL_SECONDS)
            if key in ("q", "Q"):
                break
            if key.isdigit() and int(key) <= len(job.probe_names):
                job.choose(["", *job.probe_names][int(key)])
            job.refresh()
    job.choose("")  # the screen that stays after this one shows no probe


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
