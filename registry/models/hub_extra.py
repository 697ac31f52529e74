"""Imports what the hub extra installs, or says how to install it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tpuexp import UserError

_MODULES = ("huggingface_hub", "keras_hub", "safetensors", "tokenizers")
_INSTALL = "In tpuexp's folder: pip install '.[hub]'"


def check_installed() -> None:
    """Without importing any of it, since keras-hub loads TensorFlow."""
    if not all(map(find_spec, _MODULES)):
        raise UserError("model=hub needs the hub extra.", _INSTALL)


def imported(module: str) -> Any:
    check_installed()
    try:
        return import_module(module)
    except ImportError as error:  # as when Keras is newer than keras-hub allows
        raise UserError(f"{module} does not load: {str(error)[:200]}", _INSTALL) from error
