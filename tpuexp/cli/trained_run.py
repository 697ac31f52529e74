"""The RUN, DATA and trainer arguments of the commands that use a trained run."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpuexp.catalog.problem import SPLITS
from tpuexp.cli.arguments import Parser, problem_values
from tpuexp.config.overrides import parse_value
from tpuexp.core.errors import UserError
from tpuexp.deploy.inference import Member
from tpuexp.deploy.run_data import members_for


def add_arguments(parser: Parser, default_split: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a sweep folder for its best")
    parser.add_argument("data", nargs="?", metavar="DATA", help="new examples: a folder or file")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="where to run, as trainer=cpu; how to read DATA, if that is in doubt",
    )
    parser.add_argument(
        "--split", choices=SPLITS, help=f"one of the run's own splits (default: {default_split})"
    )
    parser.add_argument(
        "--average", type=int, default=1, metavar="N", help="of a sweep: its best N models' mean"
    )
    parser.set_defaults(default_split=default_split)


def open_data(options: argparse.Namespace, *, labelled: bool) -> list[Member]:
    given = [options.run, *[options.data] * (options.data is not None), *options.overrides]
    trainer, (run, *others) = take_trainer(given)
    data, split = others[0] if others else None, options.split
    if data and split:
        raise UserError("Give either DATA or --split, not both.")
    if data in (*SPLITS, "val") and not Path(data).exists():
        data, split = None, "validation" if data == "val" else data
    how = {"average": options.average, "reading": problem_values(others[1:]), "trainer": trainer}
    return members_for(run, data, split or options.default_split, labelled=labelled, **how)


def take_trainer(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """What `trainer=NAME` and `trainer.KEY=VALUE` set, wherever they stand, and the others."""
    values, others = {}, []
    for argument in arguments:
        match = re.fullmatch(r"trainer(?:\.(\w+))?=(.*)", argument)
        if not match or Path(argument).exists():
            others.append(argument)
        elif not match[1]:
            values["name"] = match[2]
        elif (value := parse_value(f"trainer.{match[1]}", match[2])).is_sweep_override():
            raise UserError(f"{argument} must be one value.")
        else:
            values[match[1]] = value.value()
    if not others:
        raise UserError("Name the run's folder too.")
    return values, others
