"""What is printed when a sweep ends. It imports Optuna, which a single run does not need."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tpuexp.core.errors import some
from tpuexp.report.advice import advice_for_study
from tpuexp.report.formatting import (
    format_duration,
    format_number,
    format_params,
    short_keys,
    with_spread,
)
from tpuexp.report.summaries import (
    CHOSEN_ON,
    display_path,
    show_advice,
    show_members,
    show_naive,
    show_saved,
    show_time,
)
from tpuexp.report.terminal import Terminal
from tpuexp.report.views import StudyView
from tpuexp.runs.result import TrialRecord
from tpuexp.runs.run_folder import RunFolder
from tpuexp.search.ensembling import ensemble_of
from tpuexp.search.leaderboard import Leaderboard, by_problem, count_states, near_best, rank_trials
from tpuexp.search.sweep import SweepResult

_TOP_TRIALS = 5


def show_leaderboard(
    terminal: Terminal,
    studies: Sequence[Leaderboard],
    ranked: Sequence[tuple[Leaderboard, TrialRecord]],
) -> None:
    """Rank the studies of one problem. Each study's best trial is shown, wherever it ranks."""
    goals, metrics = studies[0].goals, list(studies[0].goals.directions)
    if len(metrics) > 1:
        front = {id(trial) for trial in goals.pareto_front([trial for _, trial in ranked])}
        title, shown = "Pareto front", [pair for pair in ranked if id(pair[1]) in front]
    else:
        title = "Leaderboard"
        shown = list(ranked[:_TOP_TRIALS])
        shown += [(s, trial) for s, trial in ranked[_TOP_TRIALS:] if trial is s.ranked[0]]
    keys = short_keys(key for study in studies for key in study.plan.space.keys)
    if studies[0].plan.portfolio:  # the other keys differ from model to model
        keys = {"model": "model"}
    names = ["study"] if len(studies) > 1 else []

    def row(study: Leaderboard, trial: TrialRecord) -> list[str]:
        scores = [with_spread(trial.measures[m], trial.deviations.get(m)) for m in metrics]
        params = format_params(trial.params, keys).values()
        name = [study.plan.name] if names else []
        return [*name, str(trial.number), *scores, *params]

    terminal.line(f"\n{title} for {studies[0].plan.composition.choices['problem']}", "bold")
    header = [*names, "trial", *metrics, *keys.values()]
    terminal.table(header, [row(*pair) for pair in shown], text=len(names))
    if ranked[0][1].folds:
        _show_noise(terminal, ranked, has_names=bool(names))
    for study in studies:
        for spread in study.rerun_scores():
            name = f"{study.plan.name} trial".strip().capitalize()
            seeds = f"{len(spread.values)} of {spread.seeds} seeds"
            value = with_spread(spread.mean, spread.deviation)
            terminal.line(f"{name} {spread.trial} on {seeds}: {goals.first} {value}")
    study, best = ranked[0]
    run, metric = study.folder.trial(best.number).read_result(), study.goals.epoch_goal[0]
    if run and metric in run.metrics.get("test", {}):
        value = format_number(run.metrics["test"][metric])
        terminal.line(f"On the test split (held out), the best trial has {metric} {value}.")
    for name, fitted in run.fitted_on_validation.items() if run else ():
        if "threshold" in fitted:
            chosen = f"Its threshold for {name} is {fitted['threshold']}"
            terminal.line(f"{chosen}, chosen on the same examples that rank the trials.")


def _show_noise(
    terminal: Terminal, ranked: Sequence[tuple[Leaderboard, TrialRecord]], *, has_names: bool
) -> None:
    near = set(map(id, near_best([trial for _, trial in ranked])))
    labels = [
        f"{study.plan.name} {trial.number}" if has_names else str(trial.number)
        for study, trial in ranked
        if id(trial) in near
    ]
    if labels:
        terminal.line(f"The folds cannot tell these trials from the best: {some(labels, 12)}.")
    elif len(ranked) > 1:
        terminal.line("The folds show the best trial to be better than each of the others.")


def show_ensemble(terminal: Terminal, ensemble: RunFolder) -> None:
    if not (result := ensemble.read_result()):
        return
    assert result.value is not None
    terminal.line(f"\nEnsemble, in {display_path(ensemble.path)}", "bold")
    show_members(terminal, result)
    terminal.line(f"Validation {result.metric} {format_number(result.value)} ({CHOSEN_ON}).")
    if (value := result.metrics.get("test", {}).get(result.metric)) is not None:
        terminal.line(
            f"On the test split (held out), it has {result.metric} {format_number(value)}."
        )
    show_naive(terminal, result)


def failure_lines(studies: Sequence[Leaderboard], folder: Path) -> list[str]:
    """Explain why no trial completed, and what to try."""
    trials = [trial for study in studies for trial in study.trials]
    states = Counter(trial.state for trial in trials)
    causes = Counter(
        f"{t.state}: {t.reason}" for t in trials if t.state in ("failed", "infeasible")
    )
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    hints = {
        "diverged": "The loss was not finite: lower hparams.learning_rate, or set clip_norm.",
        "failed": f"Each trial's traceback is in its train.log, under {display_path(folder)}.",
        "infeasible": "Narrow the space, loosen the constraints or lower the batch size.",
    }
    return [
        f"No trial completed: {counts or 'none was started'}.",
        *(f"  {count} × {cause}" for cause, count in causes.most_common(4)),
        *(hint for state, hint in hints.items() if states[state]),
    ]


def show_totals(terminal: Terminal, result: SweepResult) -> None:
    """Print the advice, why any study stopped early, and the trials' counts and time."""
    terminal.line()
    for studies in by_problem(result.studies):
        if not result.interruption and (ranked := rank_trials(studies)):
            best, trial = ranked[0]
            has_ensemble = ensemble_of(result.studies, best, result.folder).read_result()
            own = best.folder.trial(trial.number).read_result()
            if own and not has_ensemble:  # which has been compared already
                show_naive(terminal, own, "the best trial")
            show_advice(terminal, advice_for_study(StudyView.load("", best.folder)))
    for study in result.studies:
        if study.stopped:
            terminal.line(f"Stopped {study.plan.name}".strip() + f": {study.stopped}.", "yellow")
    counts = ", ".join(f"{n} {state}" for state, n in count_states(result.studies).items() if n)
    seconds = sum(study.seconds for study in result.studies)
    runs = (s.folder.trial(t.number).read_result() for s in result.studies for t in s.trials)
    show_time(terminal, "Time in trials", list(filter(None, runs)))
    terminal.line(f"Trials: {counts or 'none'}, in {format_duration(seconds)}", "bold")
    show_saved(terminal, result.folder.path)
