"""Reads Hydra's launcher config, which says on which cluster a sweep's workers run."""

from dataclasses import dataclass
from typing import Literal

from omegaconf import DictConfig

from tpuexp.config.yaml_files import to_dict
from tpuexp.core.errors import ConfigError
from tpuexp.core.extras import install_command
from tpuexp.typing import JsonObject

Kind = Literal["ray", "slurm", "local"]

_EXTRAS = {"ray": "ray", "submitit_slurm": "slurm", "submitit_local": "slurm"}
# They are known by class, so that a user's conf/hydra/launcher/NAME.yaml can build on one.
_KINDS: dict[str, Kind] = {"RayLauncher": "ray", "SlurmLauncher": "slurm", "LocalLauncher": "local"}


@dataclass(frozen=True)
class Launcher:
    name: str
    kind: Kind
    settings: JsonObject
    """The keys under `hydra.launcher`."""

    def __str__(self) -> str:
        return f"hydra/launcher={self.name}"

    @property
    def is_remote(self) -> bool:
        return self.kind != "local"


def launcher_of(hydra: DictConfig) -> Launcher | None:
    """Return the launcher that the `hydra` config names, or None for this machine."""
    name = hydra.runtime.choices["hydra/launcher"]
    settings = to_dict(hydra.launcher, resolve=True)
    target = str(settings.pop("_target_", "")).rpartition(".")[2]
    if target == "BasicLauncher":
        return None
    if target not in _KINDS:
        raise unknown_launcher(name)
    if "${hydra.sweep.dir}" in str(to_dict(hydra.launcher).get("submitit_folder")):
        settings["submitit_folder"] = None  # that would be the working directory
    for key in ("nodes", "tasks_per_node"):
        if settings.get(key, 1) != 1:
            raise ConfigError(
                f"hydra.launcher.{key} must be 1: each job is one worker.",
                "search.workers sets the number of jobs.",
            )
    return Launcher(name, _KINDS[target], settings)


def unknown_launcher(name: str) -> ConfigError:
    if name not in _EXTRAS:
        return ConfigError.unknown("hydra/launcher", name, ["basic", *_EXTRAS])
    return ConfigError(
        f"hydra/launcher={name} needs the {_EXTRAS[name]} extra.",
        f"To install it: {install_command(_EXTRAS[name])}",
    )
