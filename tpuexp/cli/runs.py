"""`tpuexp runs`, which lists the runs and sweeps in a folder."""

import json
import sys
from pathlib import Path

from tpuexp.cli.arguments import Parser, bounded
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.report.run_fields import Condition, check_keys
from tpuexp.report.run_list import RunList
from tpuexp.report.terminal import open_terminal
from tpuexp.runs.summary import STATES, summaries_under


def runs(parser: Parser, arguments: list[str]) -> None:
    """List the runs and sweeps in a folder and below it, newest first.

    A KEY is a config key, or one of path, kind, date, data, model, metric, score, state,
    reason, tags, command, commit, dirty and user.

    examples:
      tpuexp runs --tag baseline --sort score
      tpuexp runs outputs --where model=mlp --where 'hparams.learning_rate<0.01' --show commit
    """
    parser.add_argument("folder", nargs="?", default=".", metavar="DIR", help="default: here")
    for flag, name, meaning in (
        ("--where", "CONDITION", "keep the runs with KEY=VALUE, or with != < <= > >="),
        ("--tag", "TAG", "keep the runs that have this tag"),
        ("--show", "KEY", "add a column"),
    ):
        text = f"{meaning}; it may be repeated"
        parser.add_argument(flag, action="append", default=[], metavar=name, help=text)
    order = "by date, the newest is first; by score, the best; by any other key, the lowest"
    parser.add_argument("--sort", default="date", metavar="KEY", help=order)
    parser.add_flag("--reverse", help="reverse the order")
    parser.add_argument("--limit", type=bounded(int, 1, 1e9), metavar="N", help="show the first N")
    parser.add_flag("--json", help="print a list of objects, for scripts")
    options = parser.parse(arguments)
    if "://" in options.folder:
        raise UserError("runs needs a local folder. Mount the bucket, or copy its folders here.")
    conditions = list(map(Condition.parse, options.where))
    for condition in conditions:
        if condition.key == "state" and not any(map(condition.equals, STATES)):
            raise ConfigError.unknown("state", condition.wanted, STATES)
    with open_terminal(sys.stderr):
        found = list(summaries_under(Path(options.folder).expanduser().absolute()))
    if found:
        check_keys([options.sort, *options.show, *(own.key for own in conditions)], found)
    listed = RunList(
        run
        for run in found
        if set(options.tag) <= set(run.tags) and all(own.holds(run) for own in conditions)
    )
    listed.sort(options.sort, reverse=options.reverse)
    listed.runs = listed.runs[: options.limit]
    if options.json:
        print(json.dumps(listed.to_json(options.show), indent=2, default=str))
        return
    with open_terminal() as terminal:
        if listed.runs:
            listed.show(terminal, options.show)
        elif found:
            terminal.line(f"None of the {len(found):,} runs and sweeps matches.")
        else:
            terminal.line(f"There are no runs or sweeps in {Path(options.folder).absolute()}.")
