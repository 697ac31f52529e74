"""Sets up Hydra: where it looks for configs, and how its errors are reported."""

import copy
import re
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf.errors import OmegaConfBaseException

from tpuexp.catalog.lookup import entries, load_plugins
from tpuexp.catalog.plugins import BUILT_IN, origin_of, plugin_conf_folders
from tpuexp.config.experiment import ENTRY_KINDS
from tpuexp.config.hparams import HParams
from tpuexp.config.interpolation import limited_expansion
from tpuexp.config.keys import defaults_of
from tpuexp.config.launcher import unknown_launcher
from tpuexp.config.search import Search
from tpuexp.config.sources import YAML_SUFFIXES, ConfFolder, built_in_folder, entry_defaults
from tpuexp.core.errors import ConfigError, UserError, first_line

AUTO = "auto"
SWEEPER = "hydra_plugins.tpuexp_sweeper.OptunaSweeper"

_singletons_lock = threading.RLock()  # two threads would each make their own of Hydra's singletons


class _Repository(ConfigRepository):
    def __deepcopy__(self, memo: object) -> "_Repository":
        # Hydra copies this for each composition, only so that it may replace the list of sources.
        # A deep copy would include every stored schema, and take a fifth of the time to compose.
        return copy.copy(self)


def conf_folders(config_dirs: Sequence[Path]) -> list[Path]:
    """Return the folders to search for YAML. The first that has a file wins; entries come last."""
    load_plugins()
    own = [folder for folder in (*config_dirs, Path("conf")) if folder.is_dir()]
    installed = {built_in_folder(): BUILT_IN, **plugin_conf_folders()}
    _refuse_clashes(installed)
    return [*(f for f in own if not any(map(f.samefile, installed))), *reversed(installed)]


def create_hydra(config_dirs: Sequence[Path] = ()) -> Hydra:
    with _singletons_lock:
        version.setbase("1.3")
        plugins = Plugins.instance()
        plugins.register(ConfFolder)
        # Hydra's own scan of hydra_plugins misses an editable install.
        module, _, name = SWEEPER.rpartition(".")
        plugins.register(getattr(import_module(module), name))
        _store_schemas()

    search_path = create_config_search_path(None)
    for folder in reversed(conf_folders(config_dirs)):
        provider = BUILT_IN if folder == built_in_folder() else str(folder)
        search_path.prepend(provider, f"{ConfFolder.scheme()}://{folder.resolve()}")
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _Repository(search_path)
    return Hydra(task_name="tpuexp", config_loader=loader)


@contextmanager
def config_errors() -> Iterator[None]:
    """Turn what Hydra and OmegaConf raise into a few lines."""
    try:
        with warnings.catch_warnings(), limited_expansion():
            # A user's conf/model/cnn.yaml is meant to have the name of the entry.
            warnings.filterwarnings("ignore", message=r"\s*'.*' is validated against ConfigStore")
            yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).partition("/")
        if name.startswith("launcher/") and group == "hydra":
            raise unknown_launcher(name.removeprefix("launcher/")) from error
        if not error.options:
            raise ConfigError(f"{first_line(error)} Check the `defaults` list.") from error
        known = [option for option in error.options if not option.startswith("_")]
        raise ConfigError.unknown(group, name, known, key=group) from error
    except (HydraException, OmegaConfBaseException) as error:
        reasons = [first_line(cause) for cause in (error, error.__cause__) if cause and str(cause)]
        key = getattr(error, "full_key", None)
        # Hydra's advice to add a + only hides a typo.
        text = re.sub(r"\s*To append to .*", "", ": ".join(reasons))
        raise ConfigError(f"{key}: {text}" if key else text, key=key) from error
    except RecursionError as error:
        if file := _inheriting_from_itself(error):
            raise ConfigError(f"{file} inherits from itself through `defaults`.") from error
        raise ConfigError("A key or a value of the config is nested too deeply.") from error


def _inheriting_from_itself(error: RecursionError) -> str | None:
    """Return the file that Hydra kept loading. It has no check for a cycle of `defaults`."""
    loaded = (frame.f_locals.get("loaded") for frame, _ in traceback.walk_tb(error.__traceback__))
    files = Counter(config.path for config in loaded if isinstance(config, ConfigResult))
    return next((file for file, count in files.most_common(1) if count > 2), None)


def _refuse_clashes(folders: Mapping[Path, str]) -> None:
    """Refuse a plugin's file that hides another config, since installing it changes results."""
    owners = {
        f"{kind}/{name}": origin_of(entry)
        for kind in ENTRY_KINDS
        for name, entry in entries(kind).items()
    }
    for folder, origin in folders.items():
        for file in (file for suffix in YAML_SUFFIXES for file in folder.rglob(f"*{suffix}")):
            name = file.relative_to(folder).with_suffix("").as_posix()
            owner = owners.setdefault(name, origin)
            if owner != origin and not owner.startswith(f"{origin}/"):
                raise UserError(
                    f"Two configs are named {name}: one is {owner}, the other {origin}.",
                    "Rename one of them.",
                )


def _store_schemas() -> None:
    store = ConfigStore.instance()
    for kind in ENTRY_KINDS:
        for name in entries(kind):
            store.store(name, entry_defaults(kind, name), group=kind)
    for group in ("hparams", "search"):
        store.store(AUTO, {}, group=group)
    store.store("schemas", {"hparams": defaults_of(HParams), "search": defaults_of(Search)})
    store.store("tpuexp", {"_target_": SWEEPER}, group="hydra/sweeper")
