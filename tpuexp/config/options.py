"""Lists what can be chosen of each kind: the entries, and the config files."""

from collections.abc import Sequence
from pathlib import Path

from tpuexp.catalog.learner import Learner
from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.catalog.plugins import BUILT_IN, origin_of, plugin_conf_folders
from tpuexp.config.descriptions import summary_of
from tpuexp.config.hydra_app import conf_folders
from tpuexp.config.overrides import CHOICE_KEYS
from tpuexp.config.sources import YAML_SUFFIXES, built_in_folder


def options_of(kind: str, config_dirs: Sequence[Path]) -> dict[str, tuple[str, str]]:
    """Return each name's origin and summary. A config file hides an entry of the same name."""
    known = dict(entries(kind))
    if kind == "feature":
        roles = {"in": entries(INPUT), "out": entries(OUTPUT)}
        known = {f"{name} ({role})": roles[role][name] for role in roles for name in roles[role]}
    elif kind == "learner":  # chosen with model=NAME, so it is listed among the models too
        known = {name: cls for name, cls in entries("model").items() if issubclass(cls, Learner)}
    found = {name: (origin_of(entry), summary_of(entry)) for name, entry in known.items()}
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


def _first_comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()[:3]
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return next((text for text in comments if not text.startswith("@package")), "")
