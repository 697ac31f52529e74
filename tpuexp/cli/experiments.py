"""`tpuexp init`, `import` and `check`, which write an experiment and validate it."""

import argparse
import sys
from inspect import getattr_static
from pathlib import Path

from tpuexp import api
from tpuexp.catalog.lookup import entries, find
from tpuexp.catalog.problem import Problem
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides, parse_problem_values
from tpuexp.config.commented import experiment_file
from tpuexp.config.composition import without_data_passwords
from tpuexp.config.experiment import entry_from_config
from tpuexp.config.keys import field_hints
from tpuexp.config.validation import check_value, unknown_key
from tpuexp.core.errors import UserError
from tpuexp.data.sources import declared_features
from tpuexp.importers.files import format_experiment, import_file
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.report.terminal import open_terminal, print_error
from tpuexp.runs.overwriting import check_stdout
from tpuexp.typing import JsonObject

_NO_INFERENCE = getattr_static(Problem, "infer")


def init(parser: Parser, arguments: list[str]) -> None:
    """Print an experiment as YAML, inferred from the data."""
    parser.add_argument("data", metavar="DATA", help="a table or database, or a folder of data")
    parser.add_overrides("a value to use instead of inferring it", form="problem.KEY=VALUE")
    target = "the column to predict; repeat the flag for several"
    parser.add_argument("--target", action="append", metavar="COLUMN", help=target)
    options = parser.parse(arguments)
    check_stdout(options.data)
    values = {"path": options.data, **parse_problem_values(options.overrides)}
    if options.target:
        values["target"] = options.target if len(options.target) > 1 else options.target[0]
    with open_terminal(sys.stderr):
        section = _infer_problem(values)
        problem = entry_from_config("problem", section)
        features, samples = declared_features(problem), problem._sample_values()
    model = find("model", "auto").delegate(features)
    print(experiment_file(section, model, samples), end="")


def _infer_problem(values: JsonObject) -> JsonObject:
    """Return the section of the first problem that recognises the data."""
    problems = {  # those that override `infer`
        name: problem
        for name, problem in entries("problem").items()
        if issubclass(problem, Problem) and getattr_static(problem, "infer") is not _NO_INFERENCE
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
    raise UserError(
        f"No problem can read {values['path']} with those keys.",
        "`tpuexp list problem` shows what each one reads.",
    )


def import_config(parser: Parser, arguments: list[str]) -> None:
    """Convert a Ludwig config, or a Vertex AI or AI Platform tuning config.

    The experiment is printed as YAML. A comment at its top lists what was not carried over.
    """
    parser.add_argument("file", metavar="FILE", type=Path, help="the config, as YAML or JSON")
    parser.add_overrides("such as problem.path=train.csv", form="problem.KEY=VALUE")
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
    check_stdout(str(options.file))
    values = parse_problem_values(options.overrides)
    draft = import_file(options.file.expanduser(), dict(options.map))
    draft.override_problem(without_data_passwords({"problem": values})["problem"])
    print(format_experiment(draft, options.file.name), end="")
    if count := len(draft.left_out()):
        summary = f"Not carried over: {count} of {len(draft.settings)} keys. The file lists them."
        print_error([summary, *draft.advice])


def _pair(text: str) -> tuple[str, str]:
    name, _, key = text.rpartition("=")
    if not (name and key):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=KEY")
    return name, key


def check(parser: Parser, arguments: list[str]) -> None:
    """Validate the config and data and build the model, without training."""
    add_config_arguments(parser)
    parser.add_argument("--tpu", metavar="TYPE", help="check that it runs on this TPU (e.g. v5e-8)")
    options = parser.parse(arguments)
    overrides = parse_overrides(options)
    tpu = None if options.tpu is None else TpuType.named(options.tpu)
    with open_terminal() as terminal:
        api.check(overrides, options.config_dir, is_sweep=options.multirun, tpu=tpu)
        terminal.line("OK: the config and the data are valid, and the model builds.", "green")
