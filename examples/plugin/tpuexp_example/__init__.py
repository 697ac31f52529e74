"""Importing the entry point's module registers the entries. `conf/` beside it is found too."""

from . import angle, gated, one_thread, winds

__all__ = ["angle", "gated", "one_thread", "winds"]
