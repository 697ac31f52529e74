"""Opens a local or remote file as bytes, and decompresses it if needed."""

import bz2
import gzip
import hashlib
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tpuexp import UserError

from .scan import FileScan

_Decompressor = Callable[[IO[bytes]], Any]  # the libraries' file classes share no base
_DECOMPRESSORS: dict[bytes, _Decompressor] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_VERSION_FIELDS = ("etag", "generation", "mtime", "updated", "lastmodified", "last-modified")


def file_version(path: Path) -> tuple[int, str]:
    """Return the file's size, and a string that changes when its content does."""
    with _as_user_errors(path.name):
        if "://" not in str(path):
            if not path.is_file() and path.exists():
                raise UserError(f"{path} is not a plain file, and a table is read more than once.")
            status = path.stat()
            return status.st_size, str(status.st_mtime_ns)
        remote: Any = path  # a UPath
        info = {key.lower(): value for key, value in remote.fs.info(remote.path).items()}
        version = "".join(str(info.get(key) or "") for key in _VERSION_FIELDS)
        if not version:  # the server gives none, so the content is hashed
            with _open(path) as file:
                content = _TrackedReader(file, FileScan(path, path.name))
                version = hashlib.file_digest(content, "sha256").hexdigest()
        return info.get("size") or 0, version


@contextmanager
def open_bytes(scan: FileScan) -> Iterator[IO[bytes]]:
    """Open the decompressed content, to be read from start to end."""
    with _as_user_errors(scan.name), _open(scan.path) as raw:
        file = io.BufferedReader(_TrackedReader(raw, scan), 1 << 16)
        decompress = _decompressor(file.peek(10))
        yield decompress(file) if decompress else file


@contextmanager
def open_seekable(scan: FileScan) -> Iterator[IO[bytes]]:
    """Open the content for a format whose index is at the end, by way of a copy if needed."""
    with _as_user_errors(scan.name), _open(scan.path) as file:
        if not _is_web(scan.path) and not _decompressor(file.read(10)):
            file.seek(0)
            yield file
            return
    with open_bytes(scan) as content, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(content, copy)
        copy.seek(0)
        yield copy


def damaged_file(name: str, error: BaseException) -> UserError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
    return UserError(f"{name} is damaged or cut short: {reason}.", "Copy or save it again.")


class _TrackedReader(io.RawIOBase):
    """Reports its position to the scan, and stops when the scan is cancelled."""

    def __init__(self, file: IO[bytes], scan: FileScan) -> None:
        self._file, self._scan, self._position = file, scan, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._scan.check_cancelled()
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        self._scan.position = max(self._scan.position, self._position)
        return len(content)


def _decompressor(start: bytes) -> _Decompressor | None:
    return next((read for magic, read in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def _is_web(path: Path) -> bool:
    return str(path).startswith(("http://", "https://"))


def _open(path: Path) -> IO[bytes]:
    remote: Any = path  # a UPath, if it is on the web
    # It is read as one stream, since many web servers cannot send a range.
    file: IO[bytes] = remote.open("rb", block_size=0) if _is_web(path) else path.open("rb")
    return file


@contextmanager
def _as_user_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise damaged_file(name, error) from error
    except OSError as error:
        if type(error) in (OSError, gzip.BadGzipFile) and error.errno is None:
            raise damaged_file(name, error) from error
        raise UserError(f"Cannot read {name}: {error.strerror or repr(error)}.") from error
    except Exception as error:
        if type(error).__module__.partition(".")[0] in ("aiohttp", "gcsfs", "botocore", "fsspec"):
            raise UserError(f"Cannot read {name}: {error}".splitlines()[0]) from error
        raise
