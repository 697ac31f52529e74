"""Has Hydra merge each choice of built-in configs once, since most tests compose several.

Hydra still applies every override of a value. Whatever else could change the result, such as a
conf/ folder, an experiment file or one of Hydra's own keys, is composed from the start.
"""

import pickle
from functools import lru_cache

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from tpuexp.catalog.lookup import entries
from tpuexp.catalog.plugins import BUILT_IN
from tpuexp.config import hydra_app
from tpuexp.config.experiment import ENTRY_KINDS, GROUPS
from tpuexp.config.sources import ConfFolder

_load_configuration = ConfigLoaderImpl.load_configuration
_merged = {}


def remember():
    store_schemas = hydra_app._store_schemas
    store_if_changed = lru_cache(maxsize=1)(lambda registered: store_schemas())
    hydra_app._store_schemas = lambda: store_if_changed(_registered())
    ConfigLoaderImpl.load_configuration = _load
    # Hydra only reads its stored configs, and copying them all takes a third of each composition.
    ConfigStore.__deepcopy__ = lambda store, memo: store


def _registered():
    return tuple(entry for kind in ENTRY_KINDS for entry in entries(kind).items())


def _load(loader, config_name, overrides, *arguments, **options):
    choices = [text for text in overrides if text.partition("=")[0] in GROUPS]
    values = [text for text in overrides if text.startswith("++") and "." in text.partition("=")[0]]
    values += [text for text in overrides if text.startswith(("++out=", "++seed="))]
    is_plain = len(choices + values) == len(overrides) and "++hydra" not in "".join(values)
    if not is_plain or options or _reads_other_folders(loader):
        return _load_configuration(loader, config_name, overrides, *arguments, **options)
    key = config_name, tuple(choices), arguments, _registered()
    if key not in _merged:
        _merged[key] = pickle.dumps(_load_configuration(loader, config_name, choices, *arguments))
    config = pickle.loads(_merged[key])
    try:
        loader._apply_overrides_to_config(OverridesParser.create().parse_overrides(values), config)
    except Exception:  # so that a test sees the very error that a user gets
        return _load_configuration(loader, config_name, overrides, *arguments)
    return config


def _reads_other_folders(loader):
    folders = [source for source in loader.get_sources() if isinstance(source, ConfFolder)]
    return [folder.provider for folder in folders] != [BUILT_IN]
