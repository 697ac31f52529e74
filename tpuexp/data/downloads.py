"""Downloads a file once, with a progress bar."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.events import Task
from tpuexp.data import inventory
from tpuexp.data.cache import build_lock, digest_of, hold

CONNECT_SECONDS = 5  # for each of the host's addresses
STALL_SECONDS = 20


def download(
    url: str, *, to: Path | None = None, sha256: str | None = None, hints: Sequence[str] = ()
) -> Path:
    """Download a file, unless an earlier call has, and return the path of the local copy.

    Args:
        url: An http or https address.
        to: Where the file goes. By default it goes into tpuexp's cache.
        sha256: The checksum that the download must have.
        hints: Lines to add to the error message if the download fails.

    Raises:
        UserError: The download failed. No partial file is kept.
    """
    if to:
        _download_once(url, to, sha256, hints)
        return to
    folder = inventory.folder_of("downloads") / digest_of(url)
    hold(folder)
    target = folder / _file_name(url)
    _download_once(url, target, sha256, hints)
    inventory.label(folder)
    return target


def _file_name(url: str) -> str:
    return Path(urlsplit(url).path).name or "download"


def _download_once(url: str, target: Path, sha256: str | None, hints: Sequence[str]) -> None:
    if target.is_file():
        return
    with build_lock(target):
        if target.is_file():
            return
        progress = _ProgressBar(f"Downloading {_file_name(url)}", unit="bytes")
        try:
            with progress:
                _retrieve(url, target, sha256, progress)
        except (OSError, ValueError) as error:
            failure = UserError(f"Cannot download {url}: {_reason(error)}.", *hints)
            raise disk_full(error) or failure from error


class _ProgressBar(Task):
    """A task with the methods of tqdm that Pooch calls."""

    def update(self, size: int) -> None:
        # Pooch gives 0 for an unknown total, and counts a short last chunk in full.
        self.total = self.total or None
        self.advance(min(size, self.total - self.done) if self.total else size)

    def reset(self) -> None: ...

    def close(self) -> None: ...


def _retrieve(url: str, target: Path, sha256: str | None, progress: _ProgressBar) -> None:
    import pooch

    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(
        progressbar=progress,
        chunk_size=1 << 18,
        timeout=(CONNECT_SECONDS, STALL_SECONDS),
        headers={"Accept-Encoding": "identity"},  # so that Content-Length is the file's size
    )
    # Pooch does not flush the file to disk, and leaves it readable by its owner alone.
    with atomic.replacing(target) as scratch:
        pooch.retrieve(url, sha256, scratch.name, scratch.parent, downloader=downloader)
        scratch.chmod(scratch.parent.stat().st_mode & 0o666)


def _reason(error: BaseException) -> str:
    """Return the root cause, which Requests wraps in several long messages."""
    if "does not match the known hash" in str(error):
        return "what arrived does not have the expected checksum"
    while error.__context__:
        error = error.__context__
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return first_line(error)
