"""Imports the modules that register entries: the registry, installed plugins and `./plugins`."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, invalidate_caches, metadata
from pathlib import Path
from types import ModuleType

from tpuexp.core.errors import UserError, first_line

BUILT_IN = "built in"
_REGISTRY = "tpuexp.registry"
_LOCAL_PACKAGE = "tpuexp_local_plugins"

_origins = {_REGISTRY: BUILT_IN}
_conf_folders: dict[Path, str] = {}


def load_built_ins() -> None:
    import_module(_REGISTRY)


def import_plugins() -> None:
    """Import every plugin that has not been imported yet."""
    invalidate_caches()  # a file or a package may have been added since an attempt that failed
    load_built_ins()
    for point in metadata.entry_points(group="tpuexp.plugins"):
        package = point.dist.name if point.dist else point.name
        origin = f"from the package {package}"
        _load(point.module.partition(".")[0], origin, point.load)
        if own_package := sys.modules[point.module].__package__:
            _add_conf(Path(sys.modules[own_package].__path__[0]), origin)
    _load_folder(Path("plugins"))


def plugin_conf_folders() -> Mapping[Path, str]:
    """Return the `conf` folders that the imported plugins bring, each with its origin."""
    return _conf_folders


def origin_of(cls: type) -> str:
    for module, origin in _origins.items():
        if f"{cls.__module__}.".startswith(f"{module}."):
            return origin
    return f"from {cls.__module__}"


def _load_folder(folder: Path) -> None:
    # They get a package of their own, so that plugins/random.py cannot hide the standard library.
    package = sys.modules[_LOCAL_PACKAGE] = ModuleType(_LOCAL_PACKAGE)
    package.__path__ = [str(folder.resolve())]
    found = [*folder.glob("*.py"), *(init.parent for init in folder.glob("*/__init__.py"))]
    for path in sorted(found):
        if not path.name.startswith(("_", ".")):
            module, origin = f"{_LOCAL_PACKAGE}.{path.stem}", f"from {path.as_posix()}"
            _load(module, origin, partial(import_module, module))
            _add_conf(path, origin)
    _add_conf(folder, f"from {folder.as_posix()}")


def _add_conf(beside: Path, origin: str) -> None:
    if (beside / "conf").is_dir():
        _conf_folders[(beside / "conf").resolve()] = origin


def _load(module: str, origin: str, load: Callable[[], object]) -> None:
    _origins[module] = origin
    try:
        load()
    except UserError as error:
        if origin not in str(error):
            error.args += (f"That is in the plugin {origin}.",)
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next(frame for frame in reversed(frames) if not frame.filename.startswith("<"))
        file = place.filename.removeprefix(f"{Path.cwd()}{os.sep}")
        line = "" if isinstance(error, SyntaxError) else f" ({file}, line {place.lineno})"
        raise UserError(
            f"The plugin {origin} failed to load.",
            f"{type(error).__name__}: {first_line(error)}{line}",
            "HYDRA_FULL_ERROR=1 shows the traceback.",
        ) from error
