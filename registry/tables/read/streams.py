"""A file's bytes, wherever it lies and however it is compressed."""

import bz2
import gzip
import hashlib
import io
import lzma
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import IO, Any, TypeVar

import pyarrow as pa

from tpuexp import UserError

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_VERSION_FIELDS = ("etag", "generation", "mtime", "updated", "lastmodified", "last-modified")

Item = TypeVar("Item")


class Stopped(Exception):
    """Ends a thread's work once no one waits for it."""


@dataclass
class Visit:
    """One pass over a file: how far it has come, and what it met that the user should know."""

    path: Path
    name: str
    stop: Event = field(default_factory=Event)
    position: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    first_lines: dict[str, int] = field(default_factory=dict)

    def note(self, what: str, line: int, count: int = 1) -> None:
        self.counts[what] += count
        self.first_lines[what] = min(line, self.first_lines.get(what, line))

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def checking(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self.check()
            yield item


def stamp_of(path: Path) -> tuple[int, str]:
    """The file's size, and something that changes when its content does."""
    with _reporting(path.name):
        if "://" not in str(path):
            if not path.is_file() and path.exists():
                raise UserError(f"{path} is not a plain file, and a table is read more than once.")
            status = path.stat()
            return status.st_size, str(status.st_mtime_ns)
        remote: Any = path
        facts = {key.lower(): value for key, value in remote.fs.info(remote.path).items()}
        version = "".join(str(facts.get(key) or "") for key in _VERSION_FIELDS)
        if not version:  # the server does not say, so the content has to
            digest = hashlib.sha256()
            with _open(path) as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            version = digest.hexdigest()
        return facts.get("size") or 0, version


@contextmanager
def open_bytes(visit: Visit) -> Iterator[IO[bytes]]:
    """The content, decompressed, to be read from start to end."""
    with _reporting(visit.name), _open(visit.path) as raw:
        file = io.BufferedReader(_Watched(raw, visit), 1 << 16)
        unpack = _unpacker(file.peek(10))
        yield unpack(file) if unpack else file


@contextmanager
def open_seekable(visit: Visit) -> Iterator[IO[bytes]]:
    """The content, for formats whose index is at the end."""
    with _reporting(visit.name), _open(visit.path) as file:
        if not _is_web(visit.path) and not _unpacker(file.read(10)):
            file.seek(0)
            yield file
            return
    with open_bytes(visit) as content, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(content, copy)
        copy.seek(0)
        yield copy


def damaged(name: str, error: BaseException) -> UserError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
    return UserError(f"{name} is damaged or cut short: {reason}.", "Copy or save it again.")


class _Watched(io.RawIOBase):
    def __init__(self, file: IO[bytes], visit: Visit) -> None:
        self._file, self._visit, self._done = file, visit, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._visit.check()
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        self._done += len(content)
        self._visit.position = max(self._visit.position, self._done)
        return len(content)


def _unpacker(start: bytes) -> Callable[[Any], Any] | None:
    return next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)


def _is_web(path: Path) -> bool:
    return str(path).startswith(("http://", "https://"))


def _open(path: Path) -> IO[bytes]:
    anywhere: Any = path
    # As one stream, since many web servers cannot send a range.
    file: IO[bytes] = anywhere.open("rb", block_size=0) if _is_web(path) else path.open("rb")
    return file


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise damaged(name, error) from error
    except OSError as error:
        if type(error) in (OSError, gzip.BadGzipFile) and error.errno is None:
            raise damaged(name, error) from error
        raise UserError(f"Cannot read {name}: {error.strerror or repr(error)}.") from error
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("aiohttp", "gcsfs", "botocore", "fsspec"):
            raise UserError(f"Cannot read {name}: {error}".splitlines()[0]) from error
        raise
