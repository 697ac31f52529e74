"""`hparams.batch_size=auto` and `hparams.epochs=auto`."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tpuexp.config.experiment import with_capped_batches
from tpuexp.config.hparams import HParams
from tpuexp.training.callbacks.stopping import EarlyStopping
from tpuexp.training.state import LoopState

from commands import composed, planned
from made_tables import mixed_rows, save_table, table

AUTO = HParams(batch_size="auto", epochs="auto", auto_steps=2000)


@pytest.mark.parametrize(
    ("examples", "batch_size", "epochs"),
    [(30, 64, 200), (1000, 64, 125), (12_000, 256, 43), (10**5, 512, 20), (10**8, 512, 20)],
)
def test_more_examples_get_larger_batches_and_fewer_epochs(examples, batch_size, epochs):
    sized = AUTO.sized(examples)
    assert (sized.batch_size, sized.epochs) == (batch_size, epochs)


def test_no_example_costs_more_in_a_larger_table():
    def steps_for_each(examples):
        sized = AUTO.sized(examples)
        return sized.epochs * math.ceil(examples / sized.batch_size) / examples

    costs = [steps_for_each(10**power) for power in range(1, 9)]
    assert costs == sorted(costs, reverse=True)


def test_what_is_given_is_kept_and_what_is_chosen_is_told(notices):
    arguments = ("hparams=tabm", "hparams.auto_steps=1000", "hparams.epochs=3")
    experiment = composed(*arguments, "hparams.stages.first.epochs=auto").experiment
    first, last = with_capped_batches(experiment, {"train": 3200, "validation": 9}, 1).stages
    assert (first.hparams.epochs, last.hparams.epochs, last.hparams.batch_size) == (40, 3, 128)
    assert notices == ["Chosen for 3,200 training examples: hparams.batch_size=128"]


@pytest.mark.parametrize(
    ("epochs", "best", "last"),
    [("auto", 4, 50), ("auto", 30, 90), ("auto", 70, None), (200, 4, None)],
)
def test_automatic_patience_grows_with_the_best_epoch(epochs, best, last):
    hparams = replace(AUTO, epochs=epochs, patience="auto").sized(600)

    def stops_after(epoch):
        run = Mock(metric="auc")
        EarlyStopping(LoopState(epochs=epoch, best_epoch=best), hparams, {}).on_epoch(run, {})
        return run.stop.called

    assert next(filter(stops_after, range(best, 201)), None) == last


def test_a_table_is_sized_unless_it_has_the_rules_of_the_first_release():
    data = table(save_table("t.csv", mixed_rows(40)), "liked")
    for rules, epochs in [(1, 20), (2, "auto")]:
        (plan,) = planned(*data, f"problem.data_rules={rules}")
        assert plan.experiment.hparams.epochs == epochs
