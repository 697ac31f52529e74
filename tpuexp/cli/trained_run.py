"""The RUN and DATA arguments of `evaluate` and `predict`."""

import argparse
from pathlib import Path

from tpuexp.catalog.problem import SPLITS
from tpuexp.cli.arguments import Parser, problem_values
from tpuexp.deploy.inference import Member
from tpuexp.deploy.run_data import members_for
from tpuexp.errors import UserError


def add_arguments(parser: Parser, default_split: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a sweep folder for its best")
    parser.add_argument("data", nargs="?", metavar="DATA", help="new examples: a folder or file")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="how to read DATA, if it is in doubt"
    )
    parser.add_argument(
        "--split", choices=SPLITS, help=f"one of the run's own splits (default: {default_split})"
    )
    parser.add_argument(
        "--average", type=int, default=1, metavar="N", help="of a sweep: its best N models' mean"
    )
    parser.set_defaults(default_split=default_split)


def open_data(options: argparse.Namespace, *, labelled: bool) -> list[Member]:
    data, split = options.data, options.split
    if data and split:
        raise UserError("Give either DATA or --split, not both.")
    if data in (*SPLITS, "val") and not Path(data).exists():
        data, split = None, "validation" if data == "val" else data
    how = {"average": options.average, "reading": problem_values(options.overrides)}
    return members_for(options.run, data, split or options.default_split, labelled=labelled, **how)
