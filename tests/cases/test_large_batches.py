"""A batch that is larger than the training split."""

import json
from pathlib import Path

import pytest
import yaml

from commands import result_of, tpuexp
from made_tables import save_table, table


@pytest.fixture
def small():
    """40 rows to train on."""
    rows = [{"x": number * 7 % 50 / 10, "y": number * 7 % 50 > 24} for number in range(50)]
    return *table(save_table("t.csv", rows), "y"), "model=linear", "hparams.epochs=2"


def test_each_stage_is_capped_at_a_size_that_divides(small):
    stages = "+hparams.stages={large:{batch_size:5000},small:{batch_size:6},same:{epochs:1}}"
    sizes = "hparams.batch_size=1e6", stages, "trainer.accumulate=3"
    printed = tpuexp("check", *small, *sizes).succeeded().out
    assert [line.partition(":")[0] for line in printed.splitlines() if "is capped at" in line] == [
        "hparams.stages.large.batch_size=5000 is capped at 42",
        "hparams.batch_size=1000000 is capped at 42",
    ]


def test_check_says_that_a_batch_is_capped(small):
    printed = tpuexp("check", *small, "hparams.batch_size=1e6").succeeded().out
    assert "hparams.batch_size=1000000 is capped at 40" in printed


def test_a_batch_that_holds_the_validation_rows_too_is_not_capped(small):
    whole = "problem.train_on_validation=true", "hparams.batch_size=50"
    assert "is capped at" not in tpuexp("check", *small, *whole).succeeded().out


def test_a_stored_run_is_capped_only_if_that_leaves_its_learning_rate_alone(small):
    stored = "check", *small, "problem.data_rules=1"
    assert "is capped at" in tpuexp(*stored).succeeded().out
    assert "is capped at" not in tpuexp(*stored, "hparams.reference_batch_size=8").succeeded().out


@pytest.mark.slow
def test_a_capped_run_trains_as_one_with_that_size_and_keeps_its_command(small):
    scaled = *small, "hparams.reference_batch_size=20"
    tpuexp(*scaled, "hparams.batch_size=40", "out=exact").succeeded()
    tpuexp(*scaled, "hparams.batch_size=20000", "out=capped").succeeded()
    assert result_of("capped")["metrics"] == result_of("exact")["metrics"]
    assert "capped at 40" in Path("capped/train.log").read_text()
    assert yaml.safe_load(Path("capped/config.yaml").read_text())["hparams"]["batch_size"] == 20000
    again = tpuexp(*scaled, "hparams.batch_size=20000", "out=capped").succeeded()
    assert "has ended already" in again.out


def test_the_advice_names_no_batch_larger_than_the_data(small):
    tpuexp(*small, "hparams.batch_size=10", "out=run").succeeded()
    result = result_of("run")
    result["time"] |= {"input": 9.0, "computing": 1.0}
    for examples, is_advised in ((39, False), (40, True)):
        result["examples"]["train"] = examples
        Path("run/result.json").write_text(json.dumps(result))
        tpuexp("report", "run").succeeded()
        page = Path("run/report.html").read_text()
        assert "Starved input" in page
        assert ("hparams.batch_size=40" in page) == is_advised
