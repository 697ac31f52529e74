"""`tpuexp [KEY=VALUE ...] [-m]`: train once, or sweep."""

import argparse
import shlex
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp import api
from tpuexp.cli import hydra_flags
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides
from tpuexp.cli.main import COMMANDS, interrupted_exit_code
from tpuexp.cloud import vertex_trial
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core.interrupts import Interrupted
from tpuexp.report import summaries
from tpuexp.report.formatting import format_number
from tpuexp.report.summaries import display_path
from tpuexp.report.terminal import Terminal, open_terminal, print_error

if TYPE_CHECKING:
    from tpuexp.runs.result import TrialRecord
    from tpuexp.search.leaderboard import Leaderboard

_DESCRIPTION = """\
Choose a problem=, model=, hparams=, trainer=, search= or experiment=, and override
any key under them. To resume a job, run it again with the same out=FOLDER.

examples:
  tpuexp -m
  tpuexp problem=flowers model=efficientnet -m
  tpuexp problem=table problem.path=train.csv problem.target=income
  tpuexp problem=images problem.path=photos hparams=fine_tune hparams.epochs=10
  tpuexp model=mlp model.width=64,256 'hparams.dropout=interval(0, 0.5)' -m"""
_NOT_THE_CHIEF = "The chief has ended. Only the chief reports the results."


def main(arguments: list[str]) -> int:
    parser = Parser("", _DESCRIPTION, usage=_usage())
    add_config_arguments(parser)
    hydra_flags.add_arguments(parser)
    parser.add_argument("--version", action="version", version=metadata.version("tpuexp"))
    options = parser.parse(vertex_trial.as_overrides(arguments))
    if hydra_flags.handle(options):
        return 0
    overrides = parse_overrides(options)
    with open_terminal() as terminal:
        if options.multirun:
            return _sweep(terminal, options, overrides)
        return _run(terminal, options, overrides)


def _usage() -> str:
    rows = {"[KEY=VALUE ...]": "train once", "[KEY=VALUE ...] -m": "run a sweep"}
    rows |= {f"{name} {command.arguments}": command.summary for name, command in COMMANDS.items()}
    width = max(map(len, rows))
    return "\n       ".join(f"tpuexp {call:<{width}} {summary}" for call, summary in rows.items())


def _run(terminal: Terminal, options: argparse.Namespace, overrides: Overrides) -> int:
    try:
        ended = api.run(overrides, options.config_dir)
    except Interrupted as interruption:
        if not (interruption.folder and interruption.folder.exists()):
            raise
        summaries.show_best_so_far(terminal, interruption.folder)
        return _interrupted(terminal, options, overrides, interruption.folder, interruption)
    if ended is None:
        terminal.line(_NOT_THE_CHIEF)
        return 0
    folder, result = ended
    if result.status == "complete":
        summaries.show_run(terminal, folder, result)
        vertex_trial.report(folder, result)
        return 0
    hint = f"The traceback is in {display_path(folder / 'train.log')}."
    if result.status == "diverged":
        hint = "Lower hparams.learning_rate, or set hparams.clip_norm=1."
    elif result.reason == "out of memory":
        hint = "Lower hparams.batch_size or problem.image_size."
    print_error([f"The run {result.status}: {result.reason}.", hint])
    # Vertex AI counts a trial that exits 0 without a measurement as infeasible, not as failed.
    return 0 if result.status == "diverged" and vertex_trial.is_trial() else 1


def _sweep(terminal: Terminal, options: argparse.Namespace, overrides: Overrides) -> int:
    result = api.sweep(overrides, options.config_dir)
    if result is None:
        terminal.line(_NOT_THE_CHIEF)
        return 0
    from tpuexp.report import sweep_summary
    from tpuexp.search.leaderboard import by_problem, rank_trials

    for studies in by_problem(result.studies):
        if ranked := rank_trials(studies):
            sweep_summary.show_leaderboard(terminal, studies, ranked)
            _show_best(terminal, options, overrides, *ranked[0])
    folder = result.folder.path
    if result.studies:
        sweep_summary.show_totals(terminal, result)
    if result.interruption:
        if not folder.exists():
            raise result.interruption
        return _interrupted(terminal, options, overrides, folder, result.interruption)
    if not any(study.ranked for study in result.studies):
        print_error(sweep_summary.failure_lines(result.studies, folder))
        return 1
    return 0


def _show_best(
    terminal: Terminal,
    options: argparse.Namespace,
    overrides: Overrides,
    study: "Leaderboard",
    trial: "TrialRecord",
) -> None:
    """Print the best trial's test score, and a command that trains it again."""
    run = study.folder.trial(trial.number).read_result()
    metric = study.goals.epoch_goal[0]
    if run and metric in run.metrics.get("test", {}):
        value = format_number(run.metrics["test"][metric])
        terminal.line(f"On the test split (held out), the best trial has {metric} {value}.")
    plan = study.plan
    values = dict(trial.params)
    if plan.search.metric:
        values["problem.metric"] = metric
    if "seed" in overrides.sweeps or plan.seeds[0] != plan.experiment.seed:
        values["seed"] = plan.seeds[0]
    arguments = {
        key: typed
        for key, typed in overrides.typed.items()
        if key.partition(".")[0] not in ("search", "out") and key not in overrides.sweeps
        if not key.startswith(("hydra/launcher", "hydra.launcher"))
    }
    if plan.composition.launcher and "hydra/launcher" not in overrides.typed:  # a file chose it
        arguments["hydra/launcher"] = "hydra/launcher=basic"
    for group, position in plan.listed.items():
        arguments[group] = f"{group}={overrides.typed_choices(group)[position]}"
    arguments |= {key: f"{key}={format_value(value)}" for key, value in values.items()}
    terminal.line()
    terminal.line("To repeat the best trial:")
    terminal.line(f"  {_command(options, list(arguments.values()))}", "cyan")


def _interrupted(
    terminal: Terminal,
    options: argparse.Namespace,
    overrides: Overrides,
    folder: Path,
    interruption: KeyboardInterrupt,
) -> int:
    arguments = {"out": f"out={folder}"} | overrides.typed
    if options.multirun:
        arguments["-m"] = "-m"
    terminal.line("Interrupted. To resume:", "yellow")
    terminal.line(f"  {_command(options, list(arguments.values()))}", "cyan")
    if "trainer.host" in arguments:
        terminal.line("Run it on every host, each with its own trainer.host.")
    if "search.storage" in arguments:
        terminal.line("Any database password is left out. Add it again, or set PGPASSWORD.")
    return interrupted_exit_code(interruption)


def _command(options: argparse.Namespace, arguments: list[str]) -> str:
    folders = [f"--config-dir={folder}" for folder in options.config_dir]
    return shlex.join(["tpuexp", *folders, *arguments])
