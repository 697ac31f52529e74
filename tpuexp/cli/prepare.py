"""`tpuexp prepare`."""

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, overrides_of
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import UserError
from tpuexp.data.cache import VARIABLE
from tpuexp.data.shards import shards_entry


def main(arguments: list[str]) -> int:
    parser = Parser(
        "prepare",
        "Write a problem's TFRecord shards to the cache, where a later run finds them.\n"
        f"{VARIABLE} moves the cache, also to a URL such as gs://BUCKET/cache.\n"
        "hydra/launcher=ray spreads the work over a Ray cluster.",
    )
    add_config_arguments(parser)
    options = parser.read(arguments)
    overrides = overrides_of(options)
    if options.multirun or "out" in overrides.typed:
        raise UserError(
            "`tpuexp prepare` takes neither -m nor out.",
            f"To choose where the shards go, set {VARIABLE}, here and when you train.",
        )
    with open_terminal() as terminal:
        prepared = api.write_shards(overrides, options.config_dir)
        files = sum(len(split.files) for split in prepared.splits.values())
        terminal.line(f"{files:,} shards are in {shards_entry(prepared.key).folder}", "bold")
    return 0
