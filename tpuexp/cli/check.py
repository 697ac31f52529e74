"""`tpuexp check`."""

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides
from tpuexp.cli.output import open_terminal
from tpuexp.preflight.tpu_types import TpuType


def main(arguments: list[str]) -> int:
    parser = Parser("check", "Validate the config and data and build the model, without training.")
    add_config_arguments(parser)
    parser.add_argument("--tpu", metavar="TYPE", help="check that it runs on this TPU (e.g. v5e-8)")
    options = parser.parse(arguments)
    overrides = parse_overrides(options)
    tpu = None if options.tpu is None else TpuType.named(options.tpu)
    with open_terminal() as terminal:
        api.check(overrides, options.config_dir, is_sweep=options.multirun, tpu=tpu)
        terminal.line("OK: the config and the data are valid, and the model builds.", "green")
    return 0
