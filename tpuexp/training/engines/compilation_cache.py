"""Keeps JAX's compiled steps in the cache, for later runs and for a worker that is replaced."""

import os

from tpuexp.data import inventory
from tpuexp.data.cache import digest_of

_MOST_BYTES = 4 * 10**9  # beyond that, JAX drops those that were used longest ago


def keep_compiled_steps() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir:  # the user's own
        return
    folder = inventory.folder_of("compiled") / digest_of(jax.__version__)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only cache serves too, if it has the shards
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
