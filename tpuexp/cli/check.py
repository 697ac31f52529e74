"""`tpuexp check`."""

from tpuexp import api
from tpuexp.cli.arguments import Parser, add_config_arguments, overrides_of
from tpuexp.cli.output import open_terminal


def main(arguments: list[str]) -> int:
    parser = Parser(
        "check", "Validate the config and the data, build the model, and train nothing."
    )
    add_config_arguments(parser)
    options = parser.read(arguments)
    overrides = overrides_of(options)
    with open_terminal() as terminal:
        api.check(overrides, options.config_dir, is_sweep=options.multirun)
        terminal.line("OK: the config and the data are valid, and the model builds.", "green")
    return 0
