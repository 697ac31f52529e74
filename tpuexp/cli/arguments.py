"""The argument parser, and the arguments that several commands share."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from tpuexp.config.interpolation import unescape_interpolation
from tpuexp.config.keys import assign
from tpuexp.config.overrides import Overrides, parse_value
from tpuexp.config.sources import PRIMARY, YAML_SUFFIXES
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, nearest
from tpuexp.typing import JsonObject

_Number = TypeVar("_Number", int, float)


class Parser(argparse.ArgumentParser):
    """Accepts flags anywhere among the other arguments, and raises its errors as UserError."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            prog=f"tpuexp {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def add_flag(self, *names: str, help: str) -> None:
        self.add_argument(*names, action="store_true", help=help)

    def add_run(self) -> None:
        self.add_argument("run", metavar="RUN", help="a run folder, or a sweep to use its best run")

    def add_overrides(self, help: str, form: str = "KEY=VALUE") -> None:
        self.add_argument("overrides", nargs="*", metavar=form, help=help)

    def add_output(self, name: str, help: str) -> None:
        """Add a required -o, which must be a path on this machine."""
        self.add_argument("-o", "--output", required=True, type=_local, metavar=name, help=help)

    def add_config_dir(self, *aliases: str) -> None:
        self.add_argument(
            *("-cd", "--config-dir", *aliases),
            action="append",
            default=[],
            type=_folder,
            metavar="DIR",
            help="another config folder, which takes precedence over ./conf",
        )

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            name = unknown[0].partition("=")[0]
            match = nearest(name, self._option_string_actions) if name.startswith("-") else None
            self.error(f"unknown argument {name}" + (f". Did you mean {match}?" if match else ""))
        return options

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}", f"See `{self.prog} --help`.")


def bounded(kind: type[_Number], low: float, high: float) -> Callable[[str], _Number]:
    """Return an argparse `type` for a number from `low` to `high`."""

    def number(text: str) -> _Number:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"it must be from {low:g} to {high:g}, not {text}")
        return value

    return number


def matching(pattern: str, what: str) -> Callable[[str], str]:
    """Return an argparse `type` for text that matches the pattern, which `what` describes."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"it must be {what}, not '{text}'")
        return text

    return check


def _local(text: str) -> str:
    if "://" in text:
        raise argparse.ArgumentTypeError("this command cannot write to a URL. Give -o a path.")
    return text


def add_config_arguments(parser: Parser) -> None:
    """Add the arguments that choose an experiment. `parse_overrides` reads them."""
    parser.add_overrides("such as model=mlp or hparams.epochs=5")
    parser.add_flag("-m", "--multirun", help="run a sweep")
    parser.add_config_dir("-cp", "--config-path")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="an experiment file in DIR")
    parser.add_argument(
        "--experiment-json",
        type=_experiment_file,
        metavar="TEXT",
        help="an experiment as JSON text, as `tpuexp submit` passes it to a job",
    )


def parse_overrides(options: argparse.Namespace) -> Overrides:
    arguments = list(options.overrides)
    if options.experiment_json:
        arguments.insert(0, f"experiment={options.experiment_json}")
    if options.config_name not in (None, PRIMARY):
        stem = options.config_name.removesuffix(".yaml").removesuffix(".yml")
        folders = [*options.config_dir, Path("conf")]
        files = (folder / f"{stem}{suffix}" for folder in folders for suffix in YAML_SUFFIXES)
        file = next((file for file in files if file.is_file()), folders[0] / f"{stem}.yaml")
        arguments.insert(0, f"experiment={file}")
    return Overrides.parse(arguments)


def parse_problem_values(arguments: Sequence[str]) -> JsonObject:
    """Parse `problem.KEY=VALUE` arguments, for a command that composes no config."""
    overrides = Overrides.parse(arguments)
    values: JsonObject = {}
    for key, typed in overrides.typed.items():
        if key not in overrides.fixed or not key.startswith("problem."):
            raise UserError(f"{typed} is not of the form problem.KEY=VALUE.")
        value = parse_value(key, overrides.fixed[key].partition("=")[2]).value()
        assign(values, key.removeprefix("problem."), unescape_interpolation(value))
    return values


def _experiment_file(text: str) -> Path:
    """Save the experiment in the cache, so that printed commands to resume or repeat it work."""
    from tpuexp.data.cache import build_lock, digest_of, hold
    from tpuexp.data.inventory import folder_of

    try:
        config = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    file = folder_of("experiments") / f"{digest_of(config)}.yaml"
    hold(file)
    with build_lock(file):
        atomic.write_text(file, json.dumps(config, ensure_ascii=False))
    return file


def _folder(text: str) -> Path:
    folder = Path(text).expanduser()
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {folder}")
    return folder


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
