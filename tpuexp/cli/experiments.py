"""`tpuexp init`, `import` and `check`, which write an experiment and validate it."""

import argparse
import sys
from pathlib import Path

from tpuexp import api
from tpuexp.catalog.lookup import entries
from tpuexp.catalog.problem import Problem
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides, parse_problem_values
from tpuexp.config.experiment import entry_from_config
from tpuexp.config.keys import field_hints
from tpuexp.config.validation import check_value, unknown_key
from tpuexp.config.yaml_files import to_yaml
from tpuexp.core.errors import UserError
from tpuexp.data.sources import declared_features
from tpuexp.importers.files import format_experiment, import_file
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.report.terminal import open_terminal, print_error
from tpuexp.typing import JsonObject

_HEADING = """\
# Inferred from the data. Edit it, save it as my.yaml, and then run:
#   tpuexp experiment=my.yaml        train once
#   tpuexp experiment=my.yaml -m     tune the hyperparameters
"""


def init(arguments: list[str]) -> int:
    parser = Parser("init", "Print an experiment as YAML, inferred from the data.")
    parser.add_argument("data", metavar="DATA", help="a table, TFRecords or class folders")
    parser.add_argument("overrides", nargs="*", metavar="problem.KEY=VALUE", help="values to keep")
    parser.add_argument(
        "--target", action="append", metavar="COLUMN", help="what to predict; may be repeated"
    )
    options = parser.parse(arguments)
    values = {"path": options.data, **parse_problem_values(options.overrides)}
    if options.target:
        values["target"] = options.target if len(options.target) > 1 else options.target[0]
    with open_terminal(sys.stderr):
        section = _infer_problem(values)
        features = declared_features(entry_from_config("problem", section))
    model = entries("model")["auto"].delegate(features)  # type: ignore[attr-defined]
    print(_HEADING + to_yaml({"problem": section, "model": model}), end="")
    return 0


def _infer_problem(values: JsonObject) -> JsonObject:
    """Return the section of the first problem that recognises the data."""
    problems = {
        name: problem
        for name, problem in entries("problem").items()
        if issubclass(problem, Problem) and problem.infer.__func__ is not Problem.infer.__func__  # type: ignore[attr-defined]
    }
    candidates = [name for name in problems if values.keys() <= field_hints(problems[name]).keys()]
    if not candidates:
        known = {key for problem in problems.values() for key in field_hints(problem)}
        for key in values.keys() - known:
            raise unknown_key(f"problem.{key}", [f"problem.{other}" for other in known])
    for name in sorted(candidates, key=lambda name: problems[name].infers_last):
        hints = field_hints(problems[name])
        checked = {key: check_value(hints[key], v, f"problem.{key}") for key, v in values.items()}
        if (section := problems[name].infer(checked)) is not None:
            return {"name": name, **section}
    raise UserError(f"No problem can read {values['path']} with those keys.")


def import_config(arguments: list[str]) -> int:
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


def check(arguments: list[str]) -> int:
    parser = Parser("check", "Validate the config and data and build the model, without training.")
    add_config_arguments(parser)
    parser.add_argument("--tpu", metavar="TYPE", help="check that it runs on this TPU (e.g. v5e-8)")
    options = parser.parse(arguments)
    overrides = parse_overrides(options)
    tpu = None if options.tpu is None else TpuType.named(options.tpu)
    with open_terminal() as terminal:
        api.check(overrides, options.config_dir, is_sweep=options.multirun, tpu=tpu)
        terminal.line("OK: the config and the data are valid, and the model builds.", "green")
    return 0
