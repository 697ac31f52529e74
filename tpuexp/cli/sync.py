"""`tpuexp sync`: sends a folder to MLflow or Weights & Biases."""

from contextlib import nullcontext

from tpuexp.cli.arguments import Parser
from tpuexp.config.experiment import check_trackers
from tpuexp.config.overrides import parse_value
from tpuexp.core.errors import UserError
from tpuexp.report.terminal import open_terminal
from tpuexp.runs.folder import kind_of, output_folder, readable_folder
from tpuexp.trackers import tracking
from tpuexp.trackers.tracked_runs import read_runs


def sync(parser: Parser, arguments: list[str]) -> None:
    """Send a run or a sweep to its trackers. Whatever they have already is not sent again."""
    parser.add_argument("run", metavar="RUN", help="a run or sweep folder")
    parser.add_overrides("by default, those that it was trained with", "trackers=[NAME,...]")
    options = parser.parse(arguments)
    trackers = []
    for argument in options.overrides:
        key, _, text = argument.partition("=")
        if key != "trackers" or (value := parse_value(key, text)).is_sweep_override():
            parser.error("after RUN, it takes only a list such as 'trackers=[mlflow,wandb]'")
        trackers = check_trackers(value.value())
    # The folder gets the id by which the trackers know it, so a URL is opened for writing.
    is_url = "://" in options.run
    opened = output_folder(options.run, "") if is_url else nullcontext(readable_folder(options.run))
    with open_terminal(), opened as folder:
        kind_of(folder)  # raises unless it is a run or a sweep
        runs = read_runs(folder, "", is_live=False)
        if not runs:
            raise UserError(f"{folder} has nothing to send yet.")
        if not (trackers := trackers or check_trackers(runs[0].setting("trackers"))):
            raise UserError(
                f"{folder} was trained without trackers.",
                "Say where to send it: add 'trackers=[mlflow]' or 'trackers=[wandb]'.",
            )
        tracking.sync(folder, trackers)
