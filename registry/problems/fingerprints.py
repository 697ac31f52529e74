"""Tells whether any of a source's files has changed, without reading them."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def fingerprint(
    files: Sequence[Path], statuses: Iterable[os.stat_result | None] | None = None
) -> str:
    """Return a digest of the files' paths, sizes and modification times.

    A caller that has the `statuses` already saves a look-up for each file. None is a broken link.
    """
    statuses = statuses or (file.stat() for file in files)
    listing = [
        (str(file), status.st_size, status.st_mtime) if status else (str(file), 0, 0.0)
        for file, status in zip(files, statuses, strict=True)
    ]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()
