"""Finds the run and sweep folders below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.runs.channel import is_running
from tpuexp.runs.folder import OUR_NAMES


def find_folders(root: Path) -> Iterator[Path]:
    """Yield each run or sweep at any depth, but no sweep's trials. Links are followed once."""
    if not root.is_dir():
        raise UserError(f"There is no folder {root}.", "Give the folder that holds your runs.")
    pending, links, seen = [root], list[Path](), set()
    # Links come last, so that a run goes by its own name rather than by one such as `latest`.
    while pending or links:
        folder = (pending or links).pop()
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            notify(f"Cannot read {folder}: {error.strerror}.", warning=True)
            continue
        if "manifest.json" in entries and entries.keys() & {"config.yaml", "result.json"}:
            yield folder
            entries = {name: entry for name, entry in entries.items() if name not in OUR_NAMES}
        elif entries.keys() <= {".lock"} and is_running(folder):  # it is preparing its data
            yield folder
        elif "pyvenv.cfg" in entries:
            continue
        for name, entry in entries.items():
            if entry.is_symlink():
                links += [folder / name] if os.path.isdir(entry) else []  # noqa: PTH112
            elif entry.is_dir() and not name.startswith("."):
                pending.append(folder / name)
