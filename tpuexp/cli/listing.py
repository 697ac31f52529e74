"""`tpuexp list`."""

import inspect
from pathlib import Path

from tpuexp.catalog.learner import Learner
from tpuexp.catalog.lookup import INPUT, KINDS, OUTPUT, entries, plural
from tpuexp.catalog.plugins import BUILT_IN, origin_of, plugin_conf_folders
from tpuexp.cli.arguments import Parser
from tpuexp.config.hydra_app import conf_folders
from tpuexp.config.overrides import CHOICE_KEYS
from tpuexp.config.sources import YAML_SUFFIXES, built_in_folder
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
            found = _options(kind, options.config_dir)
            rows = [[name, *found[name]] for name in sorted(found)]
            terminal.table([kind, "origin", ""], rows, text=3)
            if not rows:
                terminal.line("There is none yet. A plugin can add one.", "dim")


def _options(kind: str, config_dirs: list[Path]) -> dict[str, tuple[str, str]]:
    """Return each name's origin and summary. A config file hides an entry of the same name."""
    known = dict(entries(kind))
    if kind == "feature":
        roles = {"in": entries(INPUT), "out": entries(OUTPUT)}
        known = {f"{name} ({role})": roles[role][name] for role in roles for name in roles[role]}
    elif kind == "learner":  # chosen with model=NAME, so it is listed among the models too
        known = {name: cls for name, cls in entries("model").items() if issubclass(cls, Learner)}
    found = {name: (origin_of(entry), _summary(entry)) for name, entry in known.items()}
    if kind not in CHOICE_KEYS:  # only these can be given as config files
        return found
    origins = {built_in_folder(): BUILT_IN, **plugin_conf_folders()}
    for folder in reversed(conf_folders(config_dirs)):
        for file in sorted((folder / kind).rglob("*")):
            if file.suffix in YAML_SUFFIXES and file.is_file() and not file.name.startswith("."):
                origin = origins.get(folder, f"from {file}")
                name = file.relative_to(folder / kind).with_suffix("").as_posix()
                found[name] = (origin, _first_comment(file))
    return found


def _summary(entry: type) -> str:
    text = inspect.cleandoc(entry.__doc__ or "").partition("\n")[0]
    return "" if text.startswith(f"{entry.__name__}(") else text  # dataclass's default docstring


def _first_comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()[:3]
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return next((text for text in comments if not text.startswith("@package")), "")
