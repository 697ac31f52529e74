"""The user's own commands, on a real TPUStrategy of eight cores."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from commands import (
    finish,
    history_of,
    losses_of,
    model_of,
    result_of,
    rows_of,
    start,
    states_of,
    tpuexp,
    trials_of,
    wait_until,
)
from made_tables import save_table, shop_rows, table
from samples import class_folders, free_port, images

pytestmark = [pytest.mark.rehearsal, pytest.mark.forks]

# Each core draws its own dropout, and mixes only its own examples, so those two are left out.
AS_ON_A_CPU = ("hparams.dropout=0", "hparams.optimizer=sgd", "trainer.precision=float32")
SERVE = """
import json, sys
from tpuexp.preflight.rehearsal import chip
chip.serve(json.loads(sys.argv[1]), int(sys.argv[2]), 8)
"""


def test_the_traced_graph_trains_scores_and_predicts_as_a_cpu_does(tpu):
    tpu.set_up(executes=True)
    model = "model=cnn", "model.width=4", "model.depth=1", "hparams.epochs=2"
    varied = "hparams.augment={flip:both,crop:0.3,rotation:15,color:0.2}"
    run = *images(class_folders("photos", 20), 8), *model, varied, *AS_ON_A_CPU
    run = *run, "hparams.batch_size=32", "hparams.learning_rate=0.1"
    printed = tpu.run(
        (*run, "trainer=tpu", "out=tpu"),
        ("predict", "tpu", "photos", "--probabilities", "-o", "tpu.csv"),
        ("evaluate", "tpu", "--json"),
    ).out
    tpuexp(*run, "trainer=cpu", "out=cpu").succeeded()
    tpuexp("predict", "cpu", "photos", "--probabilities", "-o", "cpu.csv").succeeded()

    assert result_of("tpu")["device"] == "TPU (8 cores)"
    (step,) = tpu.computations("train step")
    assert step["writes"] and step["sums"] and "uint8" in step["inputs"]
    assert len(tpu.computations("eval step")) == 3
    assert losses_of("cpu")[1][0] < 0.9 * losses_of("cpu")[0][0]
    np.testing.assert_allclose(losses_of("tpu"), losses_of("cpu"), rtol=1e-3)
    for ours, theirs in zip(*(model_of(f).get_weights() for f in ("tpu", "cpu")), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    evaluated = json.loads(printed)["metrics"]
    assert evaluated == pytest.approx(result_of("tpu")["metrics"]["validation"], rel=1e-4)
    for ours, theirs in zip(rows_of("tpu.csv"), rows_of("cpu.csv"), strict=True):
        assert ours["id"] == theirs["id"]
        assert float(ours["probability_red"]) == pytest.approx(
            float(theirs["probability_red"]), abs=2e-3
        )


def test_a_preempted_run_resumes_to_the_cpus_losses(tpu):
    tpu.set_up(executes=True)
    run = "model=linear", "hparams.epochs=12", "trainer.accumulate=2", *AS_ON_A_CPU
    run = *run, "hparams.weight_averaging=0.2"
    process = start(*run, "out=tpu")
    wait_until(lambda: history_of("tpu"), process)
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 128 + signal.SIGTERM
    assert "Resuming from step" in tpu.run((*run, "out=tpu")).out
    tpuexp(*run, "trainer=cpu", "out=cpu").succeeded()
    assert result_of("tpu")["device"] == "TPU (8 cores)"  # which trainer=auto has found
    np.testing.assert_allclose(losses_of("tpu"), losses_of("cpu"), rtol=1e-4)


def test_a_sweep_compiles_each_distinct_step_once(tpu, photos, backbone):
    model = "model=resnet", f"model.weights={backbone}", "hparams=transfer", "hparams.epochs=1"
    space = "hparams.learning_rate=0.1,0.2,0.3", "hparams.unfreeze=1,all"
    tpu.run((*images(photos), *model, *space, "trainer=tpu", "out=sweep", "-m"))
    assert states_of("sweep") == ["complete"] * 6
    order = "".join(trial["hparams.unfreeze"] for trial in trials_of("sweep"))
    assert order.count("1all") + order.count("all1") > 1  # it did come back to one
    assert len(tpu.computations("train step")) == 3  # the probe stage's is the third


def test_a_portfolio_s_ensemble_of_trees_and_networks_predicts_as_on_a_cpu(tpu):
    tpu.set_up(executes=True)
    data = *table(save_table("t.csv", shop_rows(240, 0)), "bought"), "problem.inputs=[x,z,city]"
    trees = "model=boosted_trees model.num_iterations=20 model.target_statistics=true"
    network = "model=linear hparams.epochs=2 hparams.learning_rate=0.1"
    search = "search=portfolio", f"search.portfolio=['{trees}','{network}']", "problem.folds=2"
    predict = "predict", "s/ensemble", "t.csv", "--probabilities", "-o"
    tpu.run((*data, *search, "trainer=tpu", "trainer.precision=float32", "out=s"))
    before = len(tpu.computations("eval step"))
    tpu.run((*predict, "tpu.csv"))
    assert len(tpu.computations("eval step")) == before + 1
    assert states_of("s") == ["complete"] * 2
    members = result_of("s/ensemble")["members"]
    assert {member["model"] for member in members} == {"boosted_trees", "linear"}
    tpuexp(*predict, "cpu.csv").succeeded()
    assert "Lookup" in {type(layer).__name__ for layer in model_of("s/ensemble").layers}
    ours, theirs = (
        [float(row["probability_yes"]) for row in rows_of(f"{on}.csv")] for on in ("tpu", "cpu")
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_pod_of_two_servers_trains_as_a_cpu_does(tpu, own_cache, monkeypatch):
    run = "model=linear", "hparams.epochs=2", *AS_ON_A_CPU
    tpuexp(*run, "trainer=cpu", "out=cpu").succeeded()
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    tpu.set_up(executes=True, servers=addresses)
    monkeypatch.setenv("TPU_NAME", ",".join(f"grpc://{address}" for address in addresses))
    monkeypatch.setenv("TPUEXP_CACHE", own_cache.as_uri())
    Path("elsewhere").mkdir()
    command = [sys.executable, "-c", SERVE, json.dumps(addresses)]
    servers = [start(index, command=command, cwd="elsewhere") for index in range(2)]
    try:
        tpu.run(
            (*run, "trainer=tpu", "out=pod"),
            ("predict", "pod", "--split", "validation", "-o", "pod.csv"),
        )
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    np.testing.assert_allclose(losses_of("pod"), losses_of("cpu"), rtol=1e-4)
    tpuexp("predict", "cpu", "--split", "validation", "-o", "cpu.csv").succeeded()
    assert rows_of("pod.csv") == rows_of("cpu.csv")


@pytest.mark.real_data
def test_the_headline_sweep_runs_to_a_submission(tpu, assets):
    data = "problem=flowers", f"problem.path={assets}/data/petals"
    model = "model=efficientnet", f"model.weights={assets}/weights/efficientnet_lite0.keras"
    short = "search.trials=2", "hparams.epochs=1", "hparams.stages.probe.epochs=1"
    tpu.run(
        (*data, *model, *short, "trainer=tpu", "out=sweep", "-m"),
        ("predict", "sweep", "-o", "submission.csv"),
    )
    assert states_of("sweep") == ["complete"] * 2
    assert {trial["hparams.unfreeze"] for trial in trials_of("sweep")} == {"top", "all"}
    assert len(tpu.computations("train step")) == 3
    sample = rows_of(assets / "data/petals/sample_submission.csv")
    assert sorted(row["id"] for row in rows_of("submission.csv")) == sorted(r["id"] for r in sample)


def test_a_pack_has_its_members_on_all_cores_and_exchanges_nothing(tpu):
    tpu.set_up(executes=True)
    sweep = "model=linear", "hparams.epochs=2", "hparams.learning_rate=0.1,0.2,0.3", *AS_ON_A_CPU
    sweep = *sweep, "search.ensemble=0", "-m"
    told = tpu.run((*sweep, "trainer=tpu", "search.pack=3", "out=tpu")).out
    tpuexp(*sweep, "trainer=cpu", "search.pack=1", "out=cpu").succeeded()
    assert "Pack: up to 3 runs" in told
    alone, packed = tpu.computations("train step")
    assert alone["sums"] and not packed["sums"]
    for number in range(3):
        ours, theirs = (losses_of(f"{on}/trials/{number}") for on in ("tpu", "cpu"))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
