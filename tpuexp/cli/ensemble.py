"""`tpuexp ensemble`: joins separate runs into one."""

from tpuexp import api
from tpuexp.cli.arguments import Parser
from tpuexp.report import summaries
from tpuexp.report.terminal import open_terminal


def ensemble(parser: Parser, arguments: list[str]) -> None:
    """Join trained runs into one model, with weights that are chosen on their validation split.

    A sweep stands for all of its trials that have kept their model.
    """
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run or sweep folder")
    parser.add_output("DIR", "the new run folder")
    parser.add_argument("--metric", help="what to choose the weights by (default: the runs' own)")
    options = parser.parse(arguments)
    with open_terminal() as terminal:
        folder, result = api.ensemble(options.runs, options.output, options.metric)
        summaries.show_run(terminal, folder, result)
