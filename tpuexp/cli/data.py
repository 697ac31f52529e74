"""`tpuexp prepare` and `cache`, which fill and clear the cache."""

from collections import Counter

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.data import inventory
from tpuexp.data.cache import VARIABLE, cache_root
from tpuexp.data.shards import shards_entry
from tpuexp.report.formatting import format_size
from tpuexp.report.terminal import open_terminal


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
    """Show or clear the cache. Set TPUEXP_CACHE to move it."""
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(inventory.KINDS))
    parser.add_flag("--clear", help="delete these kinds, or everything; run folders are kept")
    options = parser.parse(arguments)
    for kind in set(options.kinds) - set(inventory.KINDS):
        raise ConfigError.unknown("kind", kind, inventory.KINDS)
    kinds = dict.fromkeys(options.kinds or inventory.KINDS)
    entries = [entry for kind in kinds for entry in inventory.list_entries(kind)]
    sizes: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        sizes[entry.kind, entry.about] += entry.size
    with open_terminal() as terminal:
        if options.clear:
            inventory.clear(entries)
            terminal.line(f"Removed {format_size(sizes.total())} from {cache_root()}", "bold")
            return
        if entries:
            rows = [[kind, about, format_size(size)] for (kind, about), size in sizes.most_common()]
            terminal.table(["kind", "content", "size"], rows, text=2)
            terminal.line()
        total = format_size(sizes.total()) if entries else "Nothing"
        terminal.line(f"{total} in {cache_root()}", "bold")
