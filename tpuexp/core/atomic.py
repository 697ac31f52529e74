"""Writes files and folders so that they appear whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_PARTIAL = ".partial-"
# These have no folders, and an object that is sent from a file appears only once all is sent.
_OBJECT_STORES = {"gs", "gcs", "s3", "s3a", "abfs", "abfss", "az"}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which takes the place of `path` on success."""
    # The suffix is kept because Keras and NumPy choose a format by it.
    scratch = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}{path.suffix}")
    displaced = scratch.with_name(f"{scratch.name}-old")
    try:
        yield scratch
        if scratch.is_file():
            _flush_to_disk(scratch)
        elif path.is_dir():
            path.rename(displaced)
        scratch.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or _PARTIAL in str(error.filename)):
            error.filename = str(path)
        raise
    finally:
        remove(scratch)
        remove(displaced)


def is_object_store(url: str) -> bool:
    return url.partition("://")[0] in _OBJECT_STORES


def upload(file: Path, files: "AbstractFileSystem", target: str) -> None:
    """Send a finished file to a path of the fsspec file system `files`.

    Never open a URL to write: closing it commits what is there, even after an error or Ctrl-C.
    """
    if is_object_store(files.unstrip_protocol(target)):
        files.put_file(str(file), target)
        return
    folder = target.rpartition("/")[0]
    scratch = f"{folder}/{_PARTIAL}{secrets.token_hex(4)}"
    files.makedirs(folder, exist_ok=True)
    try:
        files.put_file(str(file), scratch)
        files.mv(scratch, target)
    except BaseException:
        with suppress(Exception):  # the store may be out of reach
            files.rm_file(scratch)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def remove_partial(folder: Path) -> None:
    """Clear what a killed writer left. Call it only while no other process writes there."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        remove(leftover)


def _flush_to_disk(path: Path) -> None:
    # Without this, a preempted machine can come back with the new name and no content.
    with path.open("r+b") as file:
        os.fsync(file.fileno())
