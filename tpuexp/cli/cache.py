"""`tpuexp cache`."""

from collections import Counter

from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import ConfigError
from tpuexp.data import inventory
from tpuexp.data.cache import VARIABLE, cache_root
from tpuexp.report.formatting import format_size


def main(arguments: list[str]) -> int:
    parser = Parser("cache", f"Show or clear the cache. Set {VARIABLE} to move it.")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(inventory.KINDS))
    parser.add_flag("--clear", help="delete it; run folders are kept")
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
            return 0
        if entries:
            rows = [[kind, about, format_size(size)] for (kind, about), size in sizes.most_common()]
            terminal.table(["kind", "content", "size"], rows, text=2)
            terminal.line()
        total = format_size(sizes.total()) if entries else "Nothing"
        terminal.line(f"{total} in {cache_root()}", "bold")
    return 0
