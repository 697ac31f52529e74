"""Entries that note on which node they run."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import tpuexp
from tpuexp.core.context import current_context


def mark(folder):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{os.environ.get('NODE', 'here')}-{os.getpid()}").touch()


@tpuexp.register("gated")
class Gated(tpuexp.Model):
    """Is not built while a file named `closed` exists."""

    def build(self, graph):
        mark("builders")
        while Path("closed").exists():
            time.sleep(0.05)
        return graph.encoded()


@tpuexp.register("held")
class Held(tpuexp.Callback):
    """While a file named `held` exists, holds a run after an epoch until it is told to stop."""

    def on_epoch(self, run, metrics):
        while Path("held").exists() and not current_context().stop_signal:
            time.sleep(0.05)


@tpuexp.register("noted")
class Noted(tpuexp.Problem):
    """Photos whose parts are noted as they are read."""

    path: str = "photos"

    def open(self):
        from tpuexp.catalog.lookup import find

        source = find("problem", "images")(path=self.path, image_size=16).open()

        def read(part):
            mark("readers")
            return part.read()

        def parts():
            return {
                split: [replace(part, read=partial(read, part)) for part in members]
                for split, members in source.parts().items()
            }

        return replace(source, parts=parts)
