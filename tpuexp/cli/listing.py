"""`tpuexp list` and `schema`, which say what an experiment can choose and set."""

import json

from tpuexp.catalog.lookup import KINDS, plural
from tpuexp.cli.arguments import Parser
from tpuexp.config.options import options_of
from tpuexp.config.overrides import CHOICE_KEYS
from tpuexp.core.errors import ConfigError
from tpuexp.report.terminal import open_terminal

_KINDS = tuple(dict.fromkeys((*CHOICE_KEYS, *KINDS, "learner")))


def list_entries(parser: Parser, arguments: list[str]) -> None:
    """List the available problems, models, hparams sets and more."""
    parser.add_argument("kind", nargs="?", metavar="KIND", help=", ".join(_KINDS))
    parser.add_config_dir()
    options = parser.parse(arguments)
    plurals = {plural(kind): kind for kind in _KINDS}
    wanted = plurals.get(options.kind, options.kind)
    if wanted and wanted not in _KINDS:
        raise ConfigError.unknown("kind", wanted, _KINDS)
    with open_terminal() as terminal:
        for position, kind in enumerate([wanted] if wanted else _KINDS):
            if position:
                terminal.line()
            found = options_of(kind, options.config_dir)
            rows = [[name, *found[name]] for name in sorted(found)]
            terminal.table([kind, "origin", ""], rows, text=3)
            if not rows:
                terminal.line("There is none yet. A plugin can add one.", "dim")


def schema(parser: Parser, arguments: list[str]) -> None:
    """Print the JSON Schema of experiment files, with which an editor completes and checks them.

    It includes your plugins and your own configs, so write it again when they change:
      tpuexp schema > tpuexp.schema.json
    """
    from tpuexp.config.json_schema import experiment_schema

    parser.add_config_dir()
    options = parser.parse(arguments)
    print(json.dumps(experiment_schema(options.config_dir), indent=1, default=str))
