import math
import statistics
from pathlib import Path

import optuna
import pytest

from tpuexp.runs.result import TrialRecord
from tpuexp.search.study import read_records

from commands import write
from studies import cliff, opened, spend

RATE = "hparams.learning_rate"
WIDE = f"{RATE}=tag(log, interval(1e-5, 10))"


def values(records, key):
    return [record.params.get(key) for record in records]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tpe", "random", "quasi_random", "cmaes", "nsga2"])
def test_a_sampler_starts_with_the_sets_values_and_resumes_without_repeating(sampler):
    arguments = (
        WIDE,
        "hparams.dropout=interval(0, 0.5)",
        f"search.sampler={sampler}",
        "search.trials=14",
    )
    with opened(*arguments) as study:
        whole = spend(study, cliff)
    for _ in range(2):
        with opened(*arguments, folder="study") as study:
            resumed = spend(study, cliff, limit=7)
    assert whole[0].params == {RATE: 0.01, "hparams.dropout": 0.1}
    assert len(set(values(whole, RATE))) == 14
    assert resumed == whole


def test_a_grid_tries_each_point_once_and_prunes_none():
    with opened("model.width=4,8", "hparams.optimizer=sgd,adam", "search.trials=20") as study:
        points = [tuple(record.params.values()) for record in spend(study)]
        assert not study.prunes
    assert points == [(4, "sgd"), (4, "adam"), (8, "sgd"), (8, "adam")]


def test_a_grid_with_too_few_trials_is_sampled_and_can_be_completed_later():
    grid = ("model.width=range(1, 7)", "hparams.dropout=range(0, 0.25, 0.1)")
    with opened(*grid, "search.trials=5", folder="study") as study:
        assert len(set(values(spend(study), "model.width"))) > 2
    with opened(*grid, folder="study") as study:
        points = [tuple(record.params.values()) for record in spend(study)]
    assert sorted(points) == [(w, d) for w in range(1, 7) for d in (0, 0.1, 0.2)]


@pytest.mark.parametrize(
    ("sweep", "trials"), [("interval(0.8, 0.99)", 20), ("choice(0.8, 0.9)", 3)]
)
def test_momentum_is_sampled_only_for_sgd(sweep, trials):
    momentum = f'{{sweep: "{sweep}", when: {{hparams.optimizer: [sgd]}}}}'
    space = f"momentum: {momentum}, optimizer: 'choice(adamw, sgd)'"
    write("mine.yaml", f"search: {{space: {{hparams: {{{space}}}}}}}")
    with opened("experiment=mine.yaml") as study:
        records = spend(study)
    assert len(records) == trials
    kinds = {(r.params["hparams.optimizer"], "hparams.momentum" in r.params) for r in records}
    assert kinds == {("adamw", False), ("sgd", True)}


@pytest.mark.slow
def test_each_scale_is_dense_where_it_should_be():
    scales = {
        "hparams.dropout": "interval(0.001, 0.999)",
        "hparams.warmup": "tag(log, interval(0.001, 0.999))",
        "hparams.momentum": "tag(reverse_log, interval(0.001, 0.999))",
        "model.width": "tag(log, int(interval(1, 1000)))",
    }
    sweeps = (f"{key}={scale}" for key, scale in scales.items())
    with opened(*sweeps, "search.sampler=quasi_random", "search.trials=33") as study:
        records = spend(study)
    medians = [statistics.median(values(records, key)) for key in scales]
    assert medians[:3] == pytest.approx([0.5, 0.03, 0.97], abs=0.06) and 10 < medians[3] < 50
    assert records[0].params["hparams.momentum"] == 0.9
    assert {type(width) for width in values(records, "model.width")} == {int}


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["accuracy", "loss"])
def test_tpe_learns_to_keep_away_from_divergence(metric):
    later = []
    for seed in range(5):
        arguments = (WIDE, f"search.metric={metric}", "search.trials=50", f"seed={seed}")
        with opened(*arguments, "hparams.dropout=0") as study:
            later += spend(study, cliff)[20:]
            assert math.isfinite(study._study.best_value)
    assert sum(record.state == "diverged" for record in later) <= 0.25 * len(later)


@pytest.mark.parametrize("pruner", ["median", "successive_halving", "hyperband", "none"])
def test_a_pruner_stops_poor_trials_and_not_the_best(pruner):
    pruned = []
    with opened(WIDE, f"search.pruner={pruner}", "hparams.epochs=9", "search.trials=12") as study:
        while claim := study.claim(may_start=True):
            value = 1 - claim.number / 20
            state = "complete"
            if any(study.report(claim, epoch, value) for epoch in range(1, 9)):
                pruned.append(claim.number)
                state = "pruned"
            with study.locked():
                study.finish(claim, TrialRecord(claim.number, state, {}, {"accuracy": value}))
    assert 0 not in pruned and bool(pruned) == (pruner != "none")


def test_a_trial_is_taken_up_once_its_holder_is_gone_and_not_before():
    with opened(WIDE, "search.trials=3", folder="study") as other:
        with opened(WIDE, "search.trials=3", folder="study") as study:
            spend(study, limit=1)
            lost = study.claim(may_start=True)
            assert [r.state for r in spend(other)] == ["complete", "interrupted", "complete"]
        taken = other.claim(may_start=True)
    assert (taken.number, taken.params) == (lost.number, lost.params)


def test_a_trial_ended_in_a_dashboard_is_given_up():
    with opened(WIDE, "search.trials=2") as study:
        claim = study.claim(may_start=True)
        study._stored.tell(claim.number, state=optuna.trial.TrialState.FAIL)
        assert study.report(claim, 1, 0.5)
        with study.locked():
            study.finish(claim, TrialRecord(claim.number, "pruned", claim.params))
        assert [record.state for record in spend(study)] == ["failed", "complete"]


@pytest.mark.slow
def test_a_new_study_learns_from_an_earlier_one():
    with opened(
        WIDE, "search.trials=25", f"{RATE}=tag(log, interval(2e-5, 10))", folder="earlier"
    ) as study:
        earlier = spend(study, cliff)
    narrower = f"{RATE}=tag(log, interval(1e-4, 10))"
    for _ in range(2):  # the second time is a resume
        with opened(narrower, "search.trials=5", folder="study") as study:
            inherited = study.inherit(read_records(Path("earlier/study.db")))
            records = spend(study, cliff)
            assert len(study._study.trials) == inherited + 5
    assert inherited == sum(rate >= 1e-4 for rate in values(earlier, RATE))
    assert records[0].params == max(earlier, key=lambda r: r.measures.get("accuracy", 0)).params
    assert len(records) == 5 and all(1e-3 < rate < 0.1 for rate in values(records, RATE))


@pytest.mark.parametrize(
    "sampler",
    ["tpe", *(pytest.param(s, marks=pytest.mark.slow) for s in ("quasi_random", "cmaes", "nsga2"))],
)
def test_a_sampler_never_repeats_a_point_of_a_grid(sampler):
    momentum = "{sweep: 'range(0.7, 0.95, 0.1)', when: {hparams.optimizer: [sgd]}}"
    rates = "range(0.005, 0.022, 0.005)"
    space = (
        f"momentum: {momentum}, optimizer: [adamw, sgd], learning_rate: '{rates}', warmup: [0.1]"
    )
    write("mine.yaml", f"search: {{space: {{hparams: {{{space}}}}}}}")
    with opened("experiment=mine.yaml", f"search.sampler={sampler}", "search.trials=15") as study:
        points = [record.params for record in spend(study, cliff)]
        assert all(point in study._plan.space.points() for point in points)
    assert len(set(map(repr, points))) == 15  # of 16


@pytest.mark.slow
def test_a_grid_that_was_begun_at_random_goes_on_with_its_sampler():
    grid = (f"{RATE}=range(0.002, 0.025, 0.002)", "search.trials=11")
    with opened(*grid, "search.sampler=random", folder="study") as study:
        begun = spend(study, cliff, limit=6)
        lost = study.claim(may_start=True)
    with opened(*grid, "search.sampler=tpe", folder="study") as study:
        records = spend(study, cliff)
    assert records[:6] == begun and records[6].params == lost.params
    assert len(set(values(records, RATE))) == 11
