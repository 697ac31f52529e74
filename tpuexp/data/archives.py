"""Turns a user's path into a folder to read, unpacking a zip or tar into the cache once."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line, nearest
from tpuexp.core.events import Task
from tpuexp.data import inventory
from tpuexp.data.cache import build_lock, digest_of, hold, is_url, path_or_url

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_UTF8_NAME_FLAG = 0x800
_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


def open_location(location: str | Path) -> Path:
    """Return the file or folder at a path or URL.

    A zip or tar archive is unpacked into the cache once, and that folder is returned.

    Raises:
        UserError: The location does not exist, cannot be reached or cannot be unpacked.
    """
    path = path_or_url(str(location))
    try:
        exists = path.exists()
    except Exception as error:  # each remote file system has its own errors
        raise UserError(f"Cannot reach {path}: {first_line(error)}") from error
    if not exists:
        raise _not_found(path)
    if not (path.name.lower().endswith(_ARCHIVE_SUFFIXES) and path.is_file()):
        return path
    status = path.stat()
    key = digest_of(str(path), status.st_size, status.st_mtime)
    folder = inventory.folder_of("unpacked") / key / "files"
    hold(folder.parent)
    if not folder.is_dir():
        with build_lock(folder):
            if not folder.is_dir():
                atomic.remove_partial(folder.parent)
                with atomic.replacing(folder) as scratch:
                    _unpack(path, scratch, status.st_mtime)
    inventory.label(folder.parent)
    return folder


def _not_found(path: Path) -> UserError:
    match = None
    if not is_url(path) and os.access(path.parent, os.R_OK) and path.parent.is_dir():
        match = nearest(path.name, (sibling.name for sibling in path.parent.iterdir()))
    guess = f" Did you mean {path.parent / match}?" if match else ""
    return UserError(f"There is no file or folder {path}.{guess}")


def _unpack(archive: Path, folder: Path, modified: float) -> None:
    folder.mkdir()
    task = Task(f"Unpacking {archive.name}", archive.stat().st_size, "bytes")
    try:
        with archive.open("rb") as file, task:
            if archive.name.lower().endswith(".zip"):
                _unzip(file, folder, task, modified)
            else:
                _untar(file, folder, task)
    # RuntimeError is a zip's password or unknown method; KeyError is a tar's hard link to nothing.
    except (*_READ_ERRORS, RuntimeError, KeyError) as error:
        raise disk_full(error) or UserError(
            f"Cannot unpack {archive}: {first_line(error)}.",
            "Copy it again, or unpack it yourself and give the folder.",
        ) from error


def _unzip(file: IO[bytes], folder: Path, task: Task, modified: float) -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            member.filename = _zip_name(member)
            _check_free_space(member.filename, member.file_size, folder)
            path = archive.extract(member, folder)  # it drops any ".." and leading "/"
            # Shards are keyed on these times, so unpacking again must give the same ones.
            if modified:  # a server may give no time, and its archive may then have changed
                os.utime(path, (modified, modified))
            task.advance(member.compress_size)


def _untar(file: IO[bytes], folder: Path, task: Task) -> None:
    def members() -> Iterator[tarfile.TarInfo]:
        for member in archive:
            _check_free_space(member.name, member.size, folder)
            if not member.isdev():
                yield member
            task.advance(max(file.tell() - task.done, 0))

    with tarfile.open(fileobj=file) as archive:
        archive.extractall(folder, members(), filter="data")


def _zip_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_NAME_FLAG:
        # macOS and Linux tools write UTF-8 without saying so.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/")


def _check_free_space(name: str, size: int, folder: Path) -> None:
    if size > shutil.disk_usage(folder).free:
        raise tarfile.TarError(f"its member {name!r} is larger than the free space in {folder}")
