"""Keeps the results of database queries in the cache, as files."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from tpuexp.core.context import current_context
from tpuexp.core.events import Event, Notice, listening
from tpuexp.data.cache import CacheEntry, build_lock, digest_of
from tpuexp.data.inventory import remove_entry
from tpuexp.typing import JsonObject

NEW_DATA = "new data for one command"
_FILE = "query.parquet"


@dataclass
class _FreshResults:
    token: str = field(default_factory=secrets.token_hex)
    folders: set[Path] = field(default_factory=set)


_fresh: ContextVar[_FreshResults | None] = ContextVar("tpuexp_fresh_results", default=None)


def cached_query(
    key: object, write: Callable[[Path], JsonObject], *, about: str = "", fresh: bool = False
) -> tuple[Path, JsonObject]:
    """Return the Parquet file that the cache holds under `key`, and what `write` said of it.

    The cache's budget never evicts the file, since the same rows may not be there to fetch again.

    Args:
        key: Any value that JSON can hold, with all that the rows depend on.
        write: Writes the rows to the path that it is given, and returns facts to keep with them.
            It is called only if the file is missing, and by one process at a time.
        about: What `tpuexp cache` shows.
        fresh: Whether the rows must be current, as new data to predict must. The file is then
            written once for this command, and removed when its rows have been prepared.
    """
    results = (_fresh.get() or _FreshResults()) if fresh else None
    entry = CacheEntry("queries", digest_of(key, results and results.token))
    if results:
        results.folders.add(entry.folder)
    if (facts := entry.read()) is None:
        # A query may be slow or billed, so even a command such as --cfg says that it runs one.
        telling = nullcontext() if current_context().listeners else listening(_print_notice)
        with telling, build_lock(entry.folder):
            if (facts := entry.read()) is None:
                entry.start()
                with entry.writing(_FILE) as scratch:
                    facts = write(scratch)
                entry.commit(facts, NEW_DATA if fresh else about)
    return entry.folder / _FILE, facts


@contextmanager
def sharing_fresh_results() -> Iterator[None]:
    """Run each fresh query once in the block, so that several models see the same rows."""
    results = _FreshResults()
    token = _fresh.set(results)
    try:
        yield
    finally:
        _fresh.reset(token)
        for folder in filter(lambda folder: folder.exists(), results.folders):
            remove_entry(folder)


def _print_notice(event: Event) -> None:
    if isinstance(event, Notice):
        print(event.text, file=sys.stderr)
