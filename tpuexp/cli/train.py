"""`tpuexp [KEY=VALUE ...] [-m]`: train once, or sweep."""

import argparse
import shlex
import signal
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp import api
from tpuexp.cli import hydra_flags
from tpuexp.cli.arguments import Parser, add_config_arguments, overrides_of
from tpuexp.cli.output import complain, open_terminal
from tpuexp.cloud import vertex_trial
from tpuexp.config.overrides import Overrides, spell
from tpuexp.core.interrupts import Interrupted
from tpuexp.report import summaries
from tpuexp.report.summaries import shown_path
from tpuexp.report.terminal import Terminal
from tpuexp.report.text import duration, score

if TYPE_CHECKING:
    from tpuexp.runs.result import TrialRecord
    from tpuexp.search.leaderboard import Leaderboard
    from tpuexp.search.sweep import SweepResult

_USAGE = """\
tpuexp [KEY=VALUE ...]                    train once
       tpuexp [KEY=VALUE ...] -m                 sweep
       tpuexp list [KIND]                        what can be chosen
       tpuexp check [KEY=VALUE ...] [--tpu TYPE] validate and build, but train nothing
       tpuexp doctor                             versions, devices and conflicts
       tpuexp init DATA [--target COLUMN]        print an experiment inferred from the data
       tpuexp import FILE                        print another tool's config as an experiment
       tpuexp prepare [KEY=VALUE ...]            write a problem's shards
       tpuexp cache [--clear]                    what the cache holds
       tpuexp evaluate RUN [DATA] [--json]       score a run or a sweep's best
       tpuexp predict RUN [DATA] -o FILE         write its predictions
       tpuexp report RUN [RUN ...]               write report.html; several runs are compared
       tpuexp watch RUN                          follow a running job, and probe it
       tpuexp compress RUN --method M -o DIR     prune it, or narrow it with MorphNet
       tpuexp export RUN --format F -o PATH      as a SavedModel, for LiteRT or for ONNX
       tpuexp serve RUN_OR_EXPORT                answer requests over HTTP
       tpuexp submit vertex|tony [KEY=VALUE ...] send it to Vertex AI or to YARN"""
_DESCRIPTION = """\
Choose problem=, model=, hparams=, trainer=, search= or experiment=, and change any
key under them. The same out=FOLDER again resumes.

examples:
  tpuexp -m
  tpuexp problem=flowers model=efficientnet -m
  tpuexp problem=table problem.path=train.csv problem.target=income
  tpuexp problem=images problem.path=photos hparams=fine_tune hparams.epochs=10
  tpuexp model=mlp model.width=64,256 'hparams.dropout=interval(0, 0.5)' -m"""
_NOT_THE_CHIEF = "The chief has ended. It alone has the results."


def main(arguments: list[str]) -> int:
    parser = Parser("", _DESCRIPTION, usage=_USAGE)
    add_config_arguments(parser)
    hydra_flags.add_arguments(parser)
    parser.add_argument("--version", action="version", version=metadata.version("tpuexp"))
    options = parser.read(vertex_trial.as_overrides(arguments))
    if hydra_flags.answer(options):
        return 0
    overrides = overrides_of(options)
    with open_terminal() as terminal:
        return (_sweep if options.multirun else _run)(terminal, options, overrides)


def _run(terminal: Terminal, options: argparse.Namespace, overrides: Overrides) -> int:
    try:
        ended = api.run(overrides, options.config_dir)
    except Interrupted as interruption:
        if not (interruption.folder and interruption.folder.exists()):
            raise
        summaries.show_standing(terminal, interruption.folder)
        return _interrupted(terminal, options, overrides, interruption.folder, interruption)
    if ended is None:
        terminal.line(_NOT_THE_CHIEF)
        return 0
    folder, result = ended
    if result.status == "complete":
        summaries.show_run(terminal, folder, result)
        vertex_trial.report(folder, result)
        return 0
    hint = f"The traceback is in {shown_path(folder / 'train.log')}."
    if result.status == "diverged":
        hint = "Lower hparams.learning_rate, or set hparams.clip_norm=1."
    elif result.reason == "out of memory":
        hint = "Lower hparams.batch_size or problem.image_size."
    complain([f"The run {result.status}: {result.reason}.", hint])
    # To Vertex, a trial that exits 0 with no measurement is infeasible, and no fault of the job.
    return 0 if result.status == "diverged" and vertex_trial.is_trial() else 1


def _sweep(terminal: Terminal, options: argparse.Namespace, overrides: Overrides) -> int:
    result = api.sweep(overrides, options.config_dir)
    if result is None:
        terminal.line(_NOT_THE_CHIEF)
        return 0
    from tpuexp.search.leaderboard import by_problem, leaderboard

    for studies in by_problem(result.studies):
        if ranked := leaderboard(studies):
            summaries.show_leaderboard(terminal, studies, ranked)
            _show_best(terminal, options, overrides, *ranked[0])
    folder = result.folder.path
    if result.studies:
        _show_counts(terminal, result)
    if result.interruption:
        if not folder.exists():
            raise result.interruption
        return _interrupted(terminal, options, overrides, folder, result.interruption)
    if not any(study.ranked for study in result.studies):
        complain(summaries.failure_lines(result.studies, folder))
        return 1
    return 0


def _show_best(
    terminal: Terminal,
    options: argparse.Namespace,
    overrides: Overrides,
    study: "Leaderboard",
    trial: "TrialRecord",
) -> None:
    run = study.folder.trial(trial.number).read_result()
    metric = study.goals.epoch_goal[0]
    if run and metric in run.metrics.get("test", {}):
        value = score(run.metrics["test"][metric])
        terminal.line(f"On the test split, which chose nothing, the best has {metric} {value}.")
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
    arguments |= {key: f"{key}={spell(value)}" for key, value in values.items()}
    terminal.line()
    terminal.line("To repeat the best trial:")
    terminal.line(f"  {_command(options, list(arguments.values()))}", "cyan")


def _show_counts(terminal: Terminal, result: "SweepResult") -> None:
    from tpuexp.report.facts import StudyFacts
    from tpuexp.report.sweep_advice import advice_for_study
    from tpuexp.search.leaderboard import by_problem, count_states, leaderboard

    terminal.line()
    for studies in by_problem(result.studies) if not result.interruption else ():
        for best, _ in leaderboard(studies)[:1]:
            summaries.show_advice(terminal, advice_for_study(StudyFacts.of("", best.folder)))
    for study in result.studies:
        if study.stopped:
            terminal.line(f"Stopped {study.plan.name}".strip() + f": {study.stopped}.", "yellow")
    counts = ", ".join(f"{n} {state}" for state, n in count_states(result.studies).items() if n)
    seconds = sum(study.seconds for study in result.studies)
    runs = (s.folder.trial(t.number).read_result() for s in result.studies for t in s.trials)
    summaries.show_time(terminal, "Time in trials", list(filter(None, runs)))
    terminal.line(f"Trials: {counts or 'none'}, in {duration(seconds)}", "bold")
    summaries.show_saved(terminal, result.folder.path)


def _interrupted(
    terminal: Terminal,
    options: argparse.Namespace,
    overrides: Overrides,
    folder: Path,
    interruption: KeyboardInterrupt,
) -> int:
    arguments = {"out": f"out={folder}"} | overrides.typed
    command = _command(options, [*arguments.values(), *["-m"] * options.multirun])
    terminal.line("Interrupted. To resume:", "yellow")
    terminal.line(f"  {command}", "cyan")
    if "trainer.host" in arguments:
        terminal.line("Run it on every host, each with its own trainer.host.")
    if "search.storage" in arguments:
        terminal.line("Any password is left out: put it back, or set PGPASSWORD.")
    return 128 + int(getattr(interruption, "signal_number", signal.SIGINT))


def _command(options: argparse.Namespace, arguments: list[str]) -> str:
    folders = [f"--config-dir={folder}" for folder in options.config_dir]
    return shlex.join(["tpuexp", *folders, *arguments])
