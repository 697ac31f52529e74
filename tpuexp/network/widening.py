"""A model that was saved in mixed precision, as one that computes in float32."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

_CONFIG = "config.json"
_NARROW = ("mixed_bfloat16", "mixed_float16", "bfloat16", "float16")


@contextmanager
def in_float32(path: Path) -> Iterator[Path]:
    """A `.keras` file with the same weights.

    Setting each layer's policy after loading would miss the casts between layers, and the
    constants that a layer rounds as it is built.
    """
    with ZipFile(path) as saved:
        config = saved.read(_CONFIG)
        if not any(f'"{policy}"'.encode() in config for policy in _NARROW[:2]):
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as folder:
            with ZipFile(copy := Path(folder, path.name), "w") as widened:
                widened.writestr(_CONFIG, json.dumps(json.loads(config, object_hook=_widened)))
                for name in set(saved.namelist()) - {_CONFIG}:
                    with saved.open(name) as old, widened.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
            yield copy


def _widened(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("dtype") in _NARROW:
        node["dtype"] = "float32"
    is_policy = node.get("class_name") in ("DTypePolicy", "FloatDTypePolicy")
    if is_policy and node["config"].get("name") in _NARROW:
        node["config"]["name"] = "float32"
    return node
