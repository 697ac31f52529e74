"""A member of a pack is the trial that it would have been alone."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from optuna import load_study

from tpuexp.search.packing import pack_request

from commands import (
    finish,
    history_of,
    in_a_process,
    losses_of,
    model_of,
    planned,
    processes_of,
    result_of,
    start,
    states_of,
    tpuexp,
    trials_of,
    wait_until,
    write,
)
from made_tables import save_table, shop_rows, table

pytestmark = pytest.mark.forks

SMALL = "model=mlp", "model.width=8", "model.depth=1"
RATES = "hparams.learning_rate=0.003,0.01,0.03"
PLUGIN = """
import tpuexp

@tpuexp.register("noisy")
class Noisy(tpuexp.Model):
    def build(self, graph):
        from keras import layers

        hidden = layers.Dense(8, use_bias=False, kernel_regularizer="l2")(graph.encoded())
        hidden = layers.GaussianNoise(0.2)(layers.BatchNormalization()(hidden))
        return graph.dropout(layers.Dropout(0.3)(hidden))
"""


def both_ways(run, *arguments, pack=4):
    """Sweep into `packed` and `alone`, and return what the first has printed."""
    run(*arguments, "search.pack=1", "out=alone", "-m").succeeded()
    return run(*arguments, f"search.pack={pack}", "out=packed", "-m").succeeded().out


def assert_same_runs(packed="packed", alone="alone"):
    assert states_of(packed) == states_of(alone)
    assert result_of(packed)["best_trial"] == result_of(alone)["best_trial"]
    for file in Path(alone).glob("trials/**/metrics.jsonl"):
        theirs, ours = file.parent, packed / file.parent.relative_to(alone)
        np.testing.assert_allclose(losses_of(ours), losses_of(theirs), rtol=1e-3)
        assert result_of(ours).get("best_epoch") == result_of(theirs).get("best_epoch")
    weights = (model_of(f"{sweep}/best").get_weights() for sweep in (packed, alone))
    for ours, theirs in zip(*weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


def request(*arguments, prunes=False):
    (plan,) = planned("model=mlp", *arguments)
    return pack_request(plan, prunes=prunes)


def test_a_sampler_keeps_four_rounds_to_learn_in_and_a_grid_needs_none():
    assert request("search.trials=64").size == 16
    assert request("search.trials=64", "search.workers=2").size == 8
    assert request("search.trials=64", "search.sampler=random").size == 64
    assert request("search.trials=64", "search.sampler=random", prunes=True).size == 16
    assert request(RATES, "seed=1,2").size == 6
    assert request("model.width=int(interval(8,512))", "search.trials=64").size == 1
    assert request("search.pack=1") is None and request("search.trial_timeout=9") is None


def test_a_size_that_cannot_hold_is_refused():
    tpuexp("search.pack=4", "search.trial_timeout=9", "-m").refused("search.trial_timeout")
    tpuexp("search.pack=0", "-m").refused("search.pack")


def test_members_keep_their_own_values_and_a_nan_touches_no_other(worker_thread):
    space = "hparams.learning_rate=0.03,1e30", "hparams.dropout=0,0.4", "hparams.clip_norm=0.1,9"
    told = both_ways(tpuexp, *SMALL, *space, "hparams.epochs=2", "hparams.weight_averaging=0.3")
    assert "Pack: up to 4 runs" in told
    assert sorted(states_of("packed")) == ["complete"] * 4 + ["diverged"] * 4
    assert len({tuple(losses_of(f"packed/trials/{n}")) for n in range(8)}) == 5
    assert_same_runs()


@pytest.mark.slow
def test_a_plugins_model_packs_over_seeds_with_its_own_noise_and_statistics():
    write("plugins/mine.py", PLUGIN)
    sweep = "model=noisy", "hparams.learning_rate=0.01,0.03", "seed=1,2", "hparams.epochs=2"
    assert "Pack: up to 4 runs" in both_ways(in_a_process, *sweep, "search.ensemble=0")
    assert losses_of("packed/trials/0") != losses_of("packed/trials/0/seeds/2")
    assert_same_runs()


@pytest.mark.slow
def test_the_same_fold_of_several_trials_packs(worker_thread):
    data = *table(save_table("t.csv", shop_rows(200, 0)), "bought"), "problem.inputs=[x,z,city]"
    both_ways(tpuexp, *data, *SMALL, RATES, "problem.folds=2", "hparams.epochs=3")
    assert "Pack: up to 3 runs" in Path("packed/trials/0/train.log").read_text()
    assert_same_runs()


@pytest.mark.slow
@pytest.mark.parametrize(
    "trainer",
    ["mirrored", pytest.param("jax", marks=[pytest.mark.extras, pytest.mark.forks(False)])],
)
def test_members_are_spread_over_devices(trainer):
    cnn = "model=cnn", "model.width=2", "model.depth=1", "hparams.epochs=1", "search.ensemble=0"
    told = both_ways(in_a_process, *cnn, RATES, f"trainer={trainer}", "trainer.devices=2")
    assert "Pack: up to 3 runs" in told
    assert_same_runs()


@pytest.mark.slow
def test_auto_packs_a_long_sweep_under_xla_with_the_same_dropout(worker_thread, monkeypatch):
    monkeypatch.setattr("tpuexp.training.packs.sizing._XLA_MIN_STEPS", 0)
    monkeypatch.setattr("tpuexp.training.packs.sizing._MIN_GAIN", 0)  # which a clock decides
    monkeypatch.setattr("tpuexp.training.packs.sizing._MAX_STEP_SECONDS", 9)
    compiled = []
    from tpuexp.training.packs.stack import Stack

    of = Stack.of
    monkeypatch.setattr(Stack, "of", lambda *given: compiled.append(given[1]) or of(*given))
    sweep = *SMALL, RATES, "hparams.dropout=0.2", "hparams.batch_size=16", "hparams.epochs=8"
    assert "Pack: up to 3 runs" in both_ways(tpuexp, *sweep, pack="auto")
    assert [(stacking.width, stacking.xla) for stacking in compiled] == [(3, True)]
    assert_same_runs()


@pytest.mark.slow
def test_auto_leaves_a_short_sweep_alone(worker_thread):
    told = tpuexp(*SMALL, "hparams.learning_rate=0.01,0.03", "hparams.epochs=1", "out=s", "-m")
    assert "Pack" not in told.succeeded().out
    assert "too short to gain" in Path("s/trials/0/train.log").read_text()


@pytest.mark.slow
def test_a_pruned_member_frees_its_place_and_only_leaders_are_saved(worker_thread, monkeypatch):
    from tpuexp.network.network import Network

    saved, save = [], Network.save
    monkeypatch.setattr(Network, "save", lambda *given: saved.append(given) or save(*given))
    sweep = *SMALL, "search.trials=16", "hparams.epochs=8", "search.pack=4", "search.keep=1"
    tpuexp(*sweep, "out=s", "-m").succeeded()
    states = states_of("s")
    assert {"complete", "pruned"} == set(states)
    times = [[row["time"] for row in history_of(f"s/trials/{n}")] for n in range(16)]
    assert any(own[1] < other[0] < own[-1] for own in times for other in times)
    assert len(saved) < states.count("complete") and Path("s/best/model.keras").is_file()
    stored = load_study(study_name=None, storage="sqlite:///s/study.db").trials
    for trial in stored:
        curve = [row["validation"]["accuracy"] for row in history_of(f"s/trials/{trial.number}")]
        assert [value for _, value in sorted(trial.intermediate_values.items())] == curve[:7]


@pytest.mark.slow
def test_a_pack_that_runs_out_of_memory_is_halved(worker_thread, monkeypatch):
    import tensorflow as tf

    from tpuexp.training.engines.tf_stacked import TensorFlowStackedSteps

    widths, train = [], TensorFlowStackedSteps.train

    def train_on_a_small_device(steps, state, batches, rows, count):
        widths.append(len(rows))
        if len(rows) > 2 and len(widths) > 4:  # in the second epoch
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return train(steps, state, batches, rows, count)

    monkeypatch.setattr(TensorFlowStackedSteps, "train", train_on_a_small_device)
    told = both_ways(tpuexp, *SMALL, f"{RATES},0.1", "hparams.epochs=3")
    assert "The pack now trains 2 at a time" in told and widths == [4] * 5 + [2] * 4
    assert_same_runs()


@pytest.mark.slow
def test_a_pack_is_watched_killed_interrupted_and_resumed(worker_thread):
    sweep = *SMALL, f"{RATES},0.001", "hparams.epochs=40", "hparams.batch_size=32", "-m"
    packed = *sweep, "search.pack=4", "trainer.checkpoint_seconds=0.2", "out=packed"
    process = start(*packed)
    wait_until(lambda: list(Path("packed").glob("trials/3/checkpoints/step*")), process)
    watched = tpuexp("watch", "packed/trials/2", "--probe", "gradients", "--json").succeeded()
    assert all(row["norm"] > 0 for row in json.loads(watched.out)["rows"])
    (worker,) = set(processes_of(process)) - {process.pid}
    os.kill(worker, signal.SIGKILL)
    log = Path("packed/trials/0/train.log")
    wait_until(lambda: " epoch " in log.read_text().partition("Resuming from")[2], process)
    process.send_signal(signal.SIGINT)
    ended = finish(process)
    assert ended.code == 130 and "Going on in packs of 2" in ended.out
    assert [trial["state"] for trial in trials_of("packed")].count("interrupted") >= 2
    assert "where 0 trials have ended" in tpuexp(*packed).succeeded().out
    tpuexp(*sweep, "search.pack=1", "out=alone").succeeded()
    assert_same_runs()
