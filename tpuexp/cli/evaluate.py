"""`tpuexp evaluate`."""

import json
import sys

from tpuexp.cli import trained_run
from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.data.inventory import in_use
from tpuexp.deploy.inference import evaluate
from tpuexp.report.summaries import show_metrics


def main(arguments: list[str]) -> int:
    parser = Parser("evaluate", "Score a trained run on labelled examples.")
    trained_run.add_arguments(parser, "validation")
    parser.add_flag("--json", help="print only JSON on stdout")
    options = parser.parse(arguments)
    with open_terminal(sys.stderr if options.json else None) as terminal, in_use():
        members = trained_run.open_members(options, labelled=True)
        metrics, split = evaluate(members), members[0].split
        if not options.json:
            show_metrics(terminal, {"value": metrics})
    if options.json:
        print(json.dumps({"examples": split.examples - split.unlabelled, "metrics": metrics}))
    return 0
