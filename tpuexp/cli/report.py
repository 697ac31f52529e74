"""`tpuexp report`."""

from pathlib import Path

from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full
from tpuexp.report.page.render import advice_for, is_report, render_page
from tpuexp.report.summaries import display_path, show_advice
from tpuexp.runs.folder import readable_folder


def main(arguments: list[str]) -> int:
    parser = Parser("report", "Write the report of a run or a sweep, or compare several.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run or sweep folders")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="default: RUN/report.html, or ./report.html"
    )
    options = parser.parse(arguments)
    folders = list(dict.fromkeys(map(readable_folder, options.runs)))
    page = render_page(folders)
    home = folders[0] if len(folders) == 1 and "://" not in options.runs[0] else Path.cwd()
    file = Path(options.output).expanduser().absolute() if options.output else home / "report.html"
    if file.exists() and not is_report(file):
        raise UserError(f"{file} is not a report, and would be overwritten.", "Give -o FILE.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(file, page)
    except OSError as error:
        cause = f"Cannot write {file}: {error.strerror}."
        raise disk_full(error) or UserError(cause, "Choose another file with -o FILE.") from error
    with open_terminal() as terminal:
        show_advice(terminal, advice_for(folders[0]) if len(folders) == 1 else [])
        terminal.line(f"Wrote {display_path(file)}", "bold")
    return 0
