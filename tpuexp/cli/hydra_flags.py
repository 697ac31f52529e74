"""Hydra's flags, such as --cfg and --info, which print something instead of training."""

import argparse
import io
from contextlib import redirect_stdout
from dataclasses import replace

from omegaconf import OmegaConf

from tpuexp.cli.arguments import Parser, parse_overrides
from tpuexp.config.composition import compose
from tpuexp.config.hydra_app import config_errors, create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.config.sources import PRIMARY
from tpuexp.config.yaml_files import to_yaml
from tpuexp.core.errors import ConfigError, without_control_codes, without_passwords
from tpuexp.data.sources import resolve_auto
from tpuexp.search.plan import plan_studies
from tpuexp.typing import JsonObject

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument_group("Hydra's options").add_argument
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config and exit")
    add("-p", "--package", metavar="KEY", help="with --cfg: only this section")
    add("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    topics = f"show what Hydra found: {', '.join(_TOPICS)}"
    add("-i", "--info", nargs="?", const="all", choices=_TOPICS, metavar="TOPIC", help=topics)
    completion = 'for tab completion, run: eval "$(tpuexp -sc install=bash)"'
    add("-sc", "--shell-completion", action="store_true", help=completion)
    add("-r", "--run", action="store_true", help=argparse.SUPPRESS)  # the default: no sweep


def handle(options: argparse.Namespace) -> bool:
    """Print what the flags ask for, and return whether any was given."""
    if not (options.cfg or options.info or options.shell_completion):
        return False
    hydra = create_hydra(options.config_dir)
    with config_errors():
        if options.shell_completion:
            hydra.shell_completion(PRIMARY, options.overrides)
            return True
        overrides = parse_overrides(options)
        if options.cfg == "job":
            for plan in plan_studies(hydra.config_loader, overrides):
                heading = f"---\n# {plan.name}\n" if plan.name else ""
                config = plan.to_config() | {"out": plan.composition.out}
                print(heading + _section(config, options.package), end="")
            return True
        shown = Overrides.parse(list(overrides.typed.values()))  # passwords are removed
        composition = resolve_auto(compose(hydra.config_loader, overrides))
        fixed = composition.overrides.fixed | shown.fixed
        arguments = replace(composition, overrides=replace(shown, fixed=fixed)).hydra_arguments
        with redirect_stdout(io.StringIO()) as output:  # a file or a variable may hold one too
            if options.cfg:
                hydra.show_cfg(PRIMARY, arguments, options.cfg, options.package, options.resolve)
            else:
                hydra.show_info(options.info, PRIMARY, arguments)
        print(without_passwords(output.getvalue()), end="")
    return True


def _section(config: JsonObject, package: str | None) -> str:
    if package in (None, "_global_"):
        return to_yaml(config)
    absent = object()
    section = OmegaConf.select(OmegaConf.create(to_yaml(config)), package, default=absent)
    if section is absent:
        raise ConfigError.unknown("package", package, config)
    if OmegaConf.is_config(section):
        return f"# @package {package}\n{OmegaConf.to_yaml(section)}"
    return f"{without_control_codes(str(section))}\n"
