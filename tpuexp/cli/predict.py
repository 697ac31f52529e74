"""`tpuexp predict`."""

import os
from pathlib import Path

from tpuexp.cli import trained_run
from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import UserError
from tpuexp.data.inventory import in_use
from tpuexp.deploy.inference import predict
from tpuexp.report.summaries import display_path


def main(arguments: list[str]) -> int:
    parser = Parser("predict", "Write a trained run's predictions to a CSV file.")
    trained_run.add_arguments(parser, "test")
    parser.add_output("FILE", "the CSV file")
    parser.add_flag("--probabilities", help="add a column for each class")
    parser.add_flag("--verbatim", help="do not escape cells that look like formulas")
    options = parser.parse(arguments)
    file = _writable(Path(options.output).expanduser().resolve())
    with open_terminal() as terminal, in_use():
        members = trained_run.open_members(options, labelled=False)
        file.parent.mkdir(parents=True, exist_ok=True)
        predict(members, file, probabilities=options.probabilities, verbatim=options.verbatim)
        count = members[0].split.examples
        terminal.line(f"Wrote {count:,} predictions to {display_path(file)}", "bold")
    return 0


def _writable(file: Path) -> Path:
    folder = next(parent for parent in file.parents if parent.exists())
    if file.exists() and not file.is_file():
        raise UserError(f"Cannot write {file}: it is not a plain file.", "Give -o a file name.")
    if file.suffix.lower() not in (".csv", ".txt", "") or file.name == "-":
        raise UserError(f"Predictions go to a CSV file, not {file.name}.", "Give -o a .csv name.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {file}: {folder} is not a writable folder.")
    return file
