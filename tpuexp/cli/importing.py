"""`tpuexp import`."""

import argparse
from pathlib import Path

from tpuexp.cli.arguments import Parser, parse_problem_values
from tpuexp.cli.output import print_error
from tpuexp.importers.files import format_experiment, import_file


def main(arguments: list[str]) -> int:
    parser = Parser(
        "import",
        "Convert a Ludwig config, or a Vertex AI or AI Platform tuning config, and print\n"
        "the experiment. A comment at its top lists what could not be carried over.",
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
        help="the tpuexp key for a tuning parameter, or the tpuexp name for a metric",
    )
    options = parser.parse(arguments)
    values = parse_problem_values(options.values)
    draft = import_file(options.file.expanduser(), dict(options.map))
    draft.override_problem(values)
    print(format_experiment(draft, options.file.name), end="")
    if count := len(draft.left_out()):
        summary = f"Not carried over: {count} of {len(draft.settings)} keys. The file lists them."
        print_error([summary, *draft.advice])
    return 0


def _pair(text: str) -> tuple[str, str]:
    name, _, key = text.rpartition("=")
    if not (name and key):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=KEY")
    return name, key
