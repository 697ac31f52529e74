"""`tpuexp init`."""

import sys

from tpuexp.catalog.lookup import entries
from tpuexp.catalog.problem import Problem
from tpuexp.cli.arguments import Parser, parse_problem_values
from tpuexp.cli.output import open_terminal
from tpuexp.config.experiment import entry_from_config
from tpuexp.config.keys import field_hints
from tpuexp.config.validation import check_value, unknown_key
from tpuexp.config.yaml_files import to_yaml
from tpuexp.core.errors import UserError
from tpuexp.data.sources import declared_features
from tpuexp.typing import JsonObject

_HEADING = """\
# Inferred from the data. Edit it, save it as my.yaml, and then run:
#   tpuexp experiment=my.yaml        train once
#   tpuexp experiment=my.yaml -m     tune the hyperparameters
"""


def main(arguments: list[str]) -> int:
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
