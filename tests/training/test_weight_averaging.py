import json

import numpy as np
import pytest

from commands import in_a_process, losses_of, model_of, result_of, tpuexp

ONE_STEP_AN_EPOCH = (
    *("model=linear", "hparams.batch_size=2000", "hparams.schedule=constant", "hparams.warmup=0"),
    *("hparams.learning_rate=0.02", "hparams.dropout=0", "problem.metric=loss"),
)


@pytest.mark.parametrize("trainer", ["cpu", pytest.param("jax", marks=pytest.mark.extras)])
@pytest.mark.slow
def test_the_average_is_validated_and_saved_while_training_goes_on_from_the_latest_weights(trainer):
    for epochs in (1, 2, 3):
        tpuexp(*ONE_STEP_AN_EPOCH, f"hparams.epochs={epochs}", f"out={epochs}").succeeded()
    averaging = "hparams.epochs=3", "hparams.weight_averaging=0.8", f"trainer={trainer}"
    run = tpuexp if trainer == "cpu" else in_a_process
    run(*ONE_STEP_AN_EPOCH, *averaging, "out=mean").succeeded()
    assert [train for train, _ in losses_of("mean")] == pytest.approx(
        [train for train, _ in losses_of("3")], rel=1e-4
    )
    first, second, third = (model_of(run).get_weights()[0] for run in "123")
    wanted = (first + second) / 2 * (1 - 1 / 2.4) + third / 2.4
    np.testing.assert_allclose(model_of("mean").get_weights()[0], wanted, atol=1e-4)
    evaluated = json.loads(tpuexp("evaluate", "mean", "--json").succeeded().out)["metrics"]
    assert evaluated["loss"] == pytest.approx(result_of("mean")["value"], rel=1e-4)


@pytest.mark.slow
def test_pruned_weights_are_not_averaged():
    pruning = "hparams.prune.sparsity=0.5", "hparams.weight_averaging=0.8", "hparams.epochs=3"
    tpuexp(*ONE_STEP_AN_EPOCH, *pruning, "out=run").succeeded()
    assert np.mean(model_of("run").get_weights()[0] == 0) == pytest.approx(0.5, abs=0.01)
