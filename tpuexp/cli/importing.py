"""`tpuexp import`."""

import argparse
from pathlib import Path

from tpuexp.cli.arguments import Parser, problem_values
from tpuexp.cli.output import complain
from tpuexp.importers.files import format_experiment, import_file


def main(arguments: list[str]) -> int:
    parser = Parser(
        "import",
        "Print a Ludwig config, or that of a Vertex AI or AI Platform tuning job, as an\n"
        "experiment, headed by what is not carried over.",
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="the config, as YAML or JSON")
    parser.add_argument(
        "values", nargs="*", metavar="problem.KEY=VALUE", help="such as problem.path=train.csv"
    )
    parser.add_argument(
        "--map",
        nargs="+",
        action="extend",
        default=[],
        type=_pair,
        metavar="NAME=KEY",
        help="our key for a tuning parameter, or our name for its metric",
    )
    options = parser.read(arguments)
    values = problem_values(options.values)
    draft = import_file(options.file.expanduser(), dict(options.map))
    draft.override_problem(values)
    print(format_experiment(draft, options.file.name), end="")
    if count := len(draft.left_out()):
        summary = f"Not carried over: {count} of {len(draft.settings)} keys. The file lists them."
        complain([summary, *draft.advice])
    return 0


def _pair(text: str) -> tuple[str, str]:
    name, _, key = text.rpartition("=")
    if not (name and key):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=KEY")
    return name, key
