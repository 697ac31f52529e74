"""The RUN, DATA and trainer arguments of the commands that use a trained run."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from tpuexp.catalog.problem import SPLITS
from tpuexp.cli.arguments import Parser, parse_problem_values
from tpuexp.config.overrides import parse_value
from tpuexp.core.errors import UserError
from tpuexp.deploy.inference import Member
from tpuexp.deploy.run_data import members_for
from tpuexp.typing import JsonObject


def add_arguments(parser: Parser, default_split: str) -> None:
    parser.add_run()
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="new examples: a folder or file")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="e.g. trainer=cpu, or how to read DATA")
    add("--split", choices=SPLITS, help=f"one of the run's own splits (default: {default_split})")
    add("--average", type=int, default=1, metavar="N", help="average a sweep's best N models")
    parser.set_defaults(default_split=default_split)


def open_members(options: argparse.Namespace, *, labelled: bool) -> list[Member]:
    # argparse cannot tell `trainer=cpu` from RUN or DATA, so the positions are assigned again.
    given = [word for word in (options.run, options.data, *options.overrides) if word is not None]
    trainer, (run, *others) = split_trainer_arguments(given)
    data, split = others[0] if others else None, options.split
    if data and split:
        raise UserError("Give either DATA or --split, not both.")
    if data in (*SPLITS, "val") and not Path(data).exists():
        data, split = None, "validation" if data == "val" else data
    reading = parse_problem_values(others[1:])
    how = {"average": options.average, "reading": reading, "trainer": trainer}
    return members_for(run, data, split or options.default_split, labelled=labelled, **how)


def split_trainer_arguments(arguments: Sequence[str]) -> tuple[JsonObject, list[str]]:
    """Return the values of `trainer=NAME` and `trainer.KEY=VALUE`, and the other arguments."""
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
        raise UserError("The RUN folder is missing from the command.")
    return values, others
