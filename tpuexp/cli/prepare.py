"""`tpuexp prepare`."""

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import UserError
from tpuexp.data.cache import VARIABLE
from tpuexp.data.shards import shards_entry


def main(arguments: list[str]) -> int:
    parser = Parser(
        "prepare",
        "Write a problem's data to the cache as TFRecord shards, for later runs to use.\n"
        f"Set {VARIABLE} to move the cache to a folder or to gs://BUCKET/cache.\n"
        "hydra/launcher=ray spreads the work over a Ray cluster.",
    )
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
    return 0
