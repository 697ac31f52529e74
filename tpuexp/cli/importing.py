"""`tpuexp import`."""

from pathlib import Path

from tpuexp.cli.arguments import Parser, problem_values
from tpuexp.cli.output import complain
from tpuexp.importers.printing import experiment_text
from tpuexp.importers.tools import import_file


def main(arguments: list[str]) -> int:
    parser = Parser(
        "import", "Print a Ludwig config as an experiment, headed by what is not carried over."
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="the config, as YAML or JSON")
    parser.add_argument(
        "values", nargs="*", metavar="problem.KEY=VALUE", help="such as problem.path=train.csv"
    )
    options = parser.read(arguments)
    values = problem_values(options.values)
    draft = import_file(options.file.expanduser())
    draft.override_problem(values)
    print(experiment_text(draft, options.file.name), end="")
    if count := len(draft.left_out()):
        complain([f"Not carried over: {count} of {len(draft.settings)} keys. The file lists them."])
    return 0
