"""Arguments that several commands share."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tpuexp.config.keys import assign
from tpuexp.config.overrides import Overrides, parse_value
from tpuexp.config.sources import PRIMARY, YAML_SUFFIXES
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, nearest


class Parser(argparse.ArgumentParser):
    """Takes flags anywhere among the other arguments, and raises its errors."""

    def __init__(self, command: str, description: str, **options: object) -> None:
        super().__init__(
            prog=f"tpuexp {command}".strip(),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,  # type: ignore[arg-type]
        )

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            name = unknown[0].partition("=")[0]
            match = nearest(name, self._option_string_actions) if name.startswith("-") else None
            self.error(f"unknown argument {name}" + (f". Did you mean {match}?" if match else ""))
        return options

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}", f"See `{self.prog} --help`.")


def bounded(kind: type, low: float, high: float) -> Callable[[str], Any]:
    """The `type` of a numeric argument."""

    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"it takes {low:g} to {high:g}, not {text}")
        return value

    return number


def add_config_arguments(parser: Parser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="what to change")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep")
    parser.add_argument(
        "-cd",
        "--config-dir",
        "-cp",
        "--config-path",
        action="append",
        default=[],
        type=_folder,
        metavar="DIR",
        help="another folder of configs, which wins over ./conf",
    )
    parser.add_argument(
        "-cn", "--config-name", metavar="NAME", help="a file in such a folder, as the experiment"
    )
    parser.add_argument(
        "--experiment-json",
        type=_experiment_file,
        metavar="TEXT",
        help="an experiment file's content, which is how `tpuexp submit` sends one",
    )


def overrides_of(options: argparse.Namespace) -> Overrides:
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


def problem_values(arguments: Sequence[str]) -> dict[str, Any]:
    """The values of `problem.KEY=VALUE` arguments, for a command that composes no config."""
    overrides = Overrides.parse(arguments)
    values: dict[str, Any] = {}
    for key, typed in overrides.typed.items():
        if key not in overrides.fixed or not key.startswith("problem."):
            raise UserError(f"{typed} is not of the form problem.KEY=VALUE.")
        value = parse_value(key, overrides.fixed[key].partition("=")[2]).value()
        assign(values, key.removeprefix("problem."), value)
    return values


def _experiment_file(text: str) -> Path:
    """Kept in the cache, so that the commands that are printed to resume or repeat it hold."""
    from tpuexp.data.cache import building, cache_root, digest_of

    try:
        config = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    file = cache_root(local=True) / "experiments" / f"{digest_of(config)}.yaml"
    with building(file):
        atomic.write_text(file, json.dumps(config, ensure_ascii=False))
    return file


def _folder(text: str) -> Path:
    folder = Path(text).expanduser()
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {folder}")
    return folder
