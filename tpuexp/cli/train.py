"""`tpuexp [KEY=VALUE ...] [-m]`: train once, or sweep."""

import shlex
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp import api
from tpuexp.cli import hydra_flags
from tpuexp.cli.arguments import Parser, add_config_arguments, parse_overrides
from tpuexp.cli.main import COMMANDS, interrupted_exit_code
from tpuexp.cloud import vertex_trial
from tpuexp.config.composition import compose
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core.errors import is_database_url
from tpuexp.core.interrupts import Interrupted
from tpuexp.report import summaries
from tpuexp.report.summaries import display_path
from tpuexp.report.terminal import Terminal, open_terminal, print_error
from tpuexp.runs.earlier import can_train_on, how_to_train_on

if TYPE_CHECKING:
    from tpuexp.runs.result import TrialRecord
    from tpuexp.search.leaderboard import Leaderboard

_NOT_THE_CHIEF = "The chief has ended. Only the chief reports the results."


def train(parser: Parser, arguments: list[str]) -> int:
    """Choose a problem=, model=, hparams=, trainer=, search= or experiment=, and override
    any key under them. To resume a job, run it again with the same out=FOLDER.

    examples:
      tpuexp -m
      tpuexp problem=flowers model=efficientnet -m
      tpuexp problem=table problem.path=train.csv problem.target=income
      tpuexp problem=images problem.path=photos hparams=fine_tune hparams.epochs=10
      tpuexp model=mlp model.width=64,256 'hparams.dropout=interval(0, 0.5)' -m
    """
    parser.usage = _usage()
    add_config_arguments(parser)
    hydra_flags.add_arguments(parser)
    parser.add_argument("--version", action="version", version=metadata.version("tpuexp"))
    options = parser.parse(vertex_trial.as_overrides(arguments))
    if hydra_flags.handle(options):
        return 0
    overrides = parse_overrides(options)
    with open_terminal() as terminal:
        job = _Job(terminal, overrides, options.config_dir)
        return job.sweep() if options.multirun or job.names_a_portfolio() else job.run()


def _usage() -> str:
    rows = {"[KEY=VALUE ...]": "train once", "[KEY=VALUE ...] -m": "run a sweep"}
    rows |= {f"{name} {usage}": summary for name, (_, usage, summary) in COMMANDS.items()}
    width = max(map(len, rows))
    return "\n       ".join(f"tpuexp {call:<{width}} {summary}" for call, summary in rows.items())


@dataclass
class _Job:
    """Trains, prints the outcome and returns the exit code."""

    terminal: Terminal
    overrides: Overrides
    config_dirs: list[Path]

    def names_a_portfolio(self) -> bool:
        """One run cannot stand in for several models, so a portfolio needs no -m."""
        if not {"search", "search.portfolio", "experiment"} & self.overrides.typed.keys():
            return False
        loader = create_hydra(self.config_dirs).config_loader
        return bool(compose(loader, self.overrides).search.portfolio)

    def run(self) -> int:
        try:
            ended = api.run(self.overrides, self.config_dirs)
        except Interrupted as interruption:
            if not (interruption.folder and interruption.folder.exists()):
                raise
            summaries.show_best_so_far(self.terminal, interruption.folder)
            self._show_how_to_resume(interruption.folder)
            return interrupted_exit_code(interruption)
        if ended is None:
            self.terminal.line(_NOT_THE_CHIEF)
            return 0
        folder, result = ended
        if result.status == "complete":
            summaries.show_run(self.terminal, folder, result)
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

    def sweep(self) -> int:
        result = api.sweep(self.overrides, self.config_dirs)
        if result is None:
            self.terminal.line(_NOT_THE_CHIEF)
            return 0
        from tpuexp.report import sweep_summary
        from tpuexp.search.ensembling import ensemble_of
        from tpuexp.search.leaderboard import by_problem, rank_trials

        for studies in by_problem(result.studies):
            if ranked := rank_trials(studies):
                sweep_summary.show_leaderboard(self.terminal, studies, ranked)
                self._show_how_to_repeat(*ranked[0])
                if not result.interruption:
                    self._show_how_to_train_on(ranked[0][0], result.folder.path)
                ensemble = ensemble_of(result.studies, studies[0], result.folder)
                sweep_summary.show_ensemble(self.terminal, ensemble)
        folder = result.folder.path
        if result.studies:
            sweep_summary.show_totals(self.terminal, result)
        if result.interruption:
            if not folder.exists():
                raise result.interruption
            self._show_how_to_resume(folder, "-m")
            return interrupted_exit_code(result.interruption)
        if not any(study.ranked for study in result.studies):
            print_error(sweep_summary.failure_lines(result.studies, folder))
            return 1
        return 0

    def _show_how_to_repeat(self, study: "Leaderboard", trial: "TrialRecord") -> None:
        """Print the sweep's command with the trial's values in place of the search."""
        overrides, plan, values = self.overrides, study.plan, dict(trial.params)
        if plan.search.metric:
            values["problem.metric"] = study.goals.epoch_goal[0]
        if plan.portfolio:
            values["problem.folds"] = plan.experiment.problem.folds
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
        self.terminal.line("\nTo repeat the best trial:")
        self._show_command(*arguments.values())

    def _show_how_to_train_on(self, study: "Leaderboard", sweep: Path) -> None:
        plan, best = study.plan, study.folder.best
        # A portfolio's best trial may be trees, whatever model its plan names.
        if best.model_file.is_file() and can_train_on(best.experiment(), plan.composition.out):
            beside = Path(f"{sweep}_{plan.name}") if plan.name else sweep
            heading, command = how_to_train_on(best, beside=beside)
            self.terminal.line(heading)
            self.terminal.line(command, "cyan")

    def _show_how_to_resume(self, folder: Path, *flags: str) -> None:
        arguments = {"out": f"out={folder}"} | self.overrides.typed
        self.terminal.line("Interrupted. To resume:", "yellow")
        self._show_command(*arguments.values(), *flags)
        if "trainer.host" in arguments:
            self.terminal.line("Run it on every host, each with its own trainer.host.")
        if any(is_database_url(typed.partition("=")[2]) for typed in arguments.values()):
            self.terminal.line("Any database password is left out. Add it, or set PGPASSWORD.")

    def _show_command(self, *arguments: str) -> None:
        folders = [f"--config-dir={folder}" for folder in self.config_dirs]
        self.terminal.line(f"  {shlex.join(['tpuexp', *folders, *arguments])}", "cyan")
