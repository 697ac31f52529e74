"""Hydra's launcher: on which cluster a sweep's workers run."""

from dataclasses import dataclass
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from tpuexp.core.errors import ConfigError

Kind = Literal["ray", "slurm", "local"]

_EXTRAS = {"ray": "ray", "submitit_slurm": "slurm", "submitit_local": "slurm"}
# By class and not by name, so that a user's conf/hydra/launcher/NAME.yaml can build on one.
_KINDS: dict[str, Kind] = {"RayLauncher": "ray", "SlurmLauncher": "slurm", "LocalLauncher": "local"}


@dataclass(frozen=True)
class Launcher:
    name: str
    kind: Kind
    settings: dict[str, Any]
    """The keys under `hydra.launcher`."""

    def __str__(self) -> str:
        return f"hydra/launcher={self.name}"

    @property
    def is_remote(self) -> bool:
        return self.kind != "local"


def launcher_of(hydra: DictConfig) -> Launcher | None:
    name = hydra.runtime.choices["hydra/launcher"]
    settings: Any = OmegaConf.to_container(hydra.launcher, resolve=True)
    target = str(settings.pop("_target_", "")).rpartition(".")[2]
    if target == "BasicLauncher":
        return None
    if target not in _KINDS:
        raise unknown_launcher(name)
    if "submitit_folder" in settings and "${hydra.sweep.dir}" in _unresolved_folder(hydra):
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
        f"In tpuexp's folder: pip install '.[{_EXTRAS[name]}]'",
    )


def _unresolved_folder(hydra: DictConfig) -> str:
    values: Any = OmegaConf.to_container(hydra.launcher)
    return str(values["submitit_folder"])
