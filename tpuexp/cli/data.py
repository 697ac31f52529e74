"""`tpuexp prepare` and `cache`, which fill and clear the cache."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, bounded, parse_overrides
from tpuexp.core.errors import ConfigError, UserError, disk_full, first_line
from tpuexp.core.events import notify
from tpuexp.core.sizes import format_size
from tpuexp.data import budget, inventory
from tpuexp.data.cache import VARIABLE, cache_root, is_url
from tpuexp.data.holds import Holds
from tpuexp.data.inventory import EntryInfo
from tpuexp.data.shards import shards_entry
from tpuexp.report.terminal import Terminal, open_terminal


def prepare(parser: Parser, arguments: list[str]) -> None:
    """Write a problem's data to the cache as TFRecord shards, for later runs to use.

    Set TPUEXP_CACHE to move the cache to a folder or to gs://BUCKET/cache.
    hydra/launcher=ray spreads the work over a Ray cluster.
    """
    add_config_arguments(parser)
    options = parser.parse(arguments)
    overrides = parse_overrides(options)
    if options.multirun or "out" in overrides.typed:
        raise UserError(
            "`tpuexp prepare` takes neither -m nor out.",
            f"To choose where the shards go, set {VARIABLE} both now and when you train.",
        )
    with open_terminal() as terminal:
        prepared = api.write_shards(overrides, options.config_dir)
        files = sum(len(split.files) for split in prepared.splits.values())
        terminal.line(f"{files:,} shards are in {shards_entry(prepared.key).folder}", "bold")


def cache(parser: Parser, arguments: list[str]) -> None:
    """Show or clear the cache, or set its budget. Set TPUEXP_CACHE to move it."""
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(inventory.KINDS))
    parser.add_flag("--clear", help="delete these kinds, or everything, except what is in use")
    parser.add_argument(
        "--budget",
        type=bounded(float, 0, math.inf),
        metavar="GB",
        help=f"the size to keep to from now on, or inf (default {budget.DEFAULT_GB:g})",
    )
    options = parser.parse(arguments)
    for kind in set(options.kinds) - set(inventory.KINDS):
        raise ConfigError.unknown("kind", kind, inventory.KINDS)
    if options.kinds and options.budget is not None:
        raise UserError("--budget is for the whole cache, so it takes no KIND.")
    with open_terminal() as terminal, _cache_errors():
        if options.budget is not None:
            _set_budget(options.budget)
        kinds = dict.fromkeys(options.kinds or inventory.KINDS)
        entries = [entry for kind in kinds for entry in inventory.list_entries(kind)]
        if options.clear:
            _clear(entries, terminal)
        else:
            _show(entries, terminal)


@contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot use the cache at {cache_root()}: {first_line(error)}"
        raise disk_full(error) or UserError(message) from error


def _set_budget(gigabytes: float) -> None:
    budget.write_budget(gigabytes)
    limit = budget.read_budget()
    if (size := budget.trim(limit)) > limit:
        notify(budget.over_budget(size, limit), warning=True)


def _clear(entries: Sequence[EntryInfo], terminal: Terminal) -> None:
    removed = inventory.remove_unheld(entries) if entries else []
    terminal.line(f"Removed {_total(removed)} from {cache_root()}", "bold")
    if kept := set(entries) - set(removed):
        holds = inventory.current_holds()
        if held := {entry for entry in kept if entry.key in holds}:
            terminal.line(f"Kept {_total(held)}, which running jobs are using.")
        if others := kept - held:
            raise UserError(
                f"Cannot remove {_total(others)}, such as {min(e.path for e in others)}.",
                "Check that you may write to it.",
            )


def _show(entries: Sequence[EntryInfo], terminal: Terminal) -> None:
    if entries:
        groups, holds = defaultdict(list), inventory.current_holds()
        for entry in entries:
            groups[entry.kind, entry.about].append(entry)
        largest_first = sorted(groups.items(), key=lambda item: -sum(e.size for e in item[1]))
        rows = [[*name, _last_use(group, holds), _total(group)] for name, group in largest_first]
        terminal.table(["kind", "content", "last used", "size"], rows, text=3)
        terminal.line()
    terminal.line(f"{_total(entries) if entries else 'Nothing'} in {cache_root()}", "bold")
    limit = budget.read_budget()
    amount = format_size(limit) if math.isfinite(limit) else "unlimited"
    terminal.line(f"The budget is {amount}. `tpuexp cache --budget GB` changes it.")
    if is_url(cache_root()):
        terminal.line(f"It applies to {cache_root(local=True)}. Nothing at a URL is evicted.")


def _last_use(entries: Sequence[EntryInfo], holds: Holds) -> str:
    if any(entry.key in holds for entry in entries):
        return "in use"
    latest = max(entry.last_used or 0 for entry in entries)
    return f"{datetime.fromtimestamp(latest):%Y-%m-%d %H:%M}" if latest else ""


def _total(entries: Iterable[EntryInfo]) -> str:
    return format_size(sum(entry.size for entry in entries))
