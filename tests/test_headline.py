"""The sweeps that the README shows, on all of their data."""

import json

import pytest

from commands import in_a_process, prepared, result_of, rows_of

pytestmark = pytest.mark.forks


def flowers(assets, data):
    weights = f"model.weights={assets}/weights/efficientnet_lite0.keras"
    return "problem=flowers", f"problem.path={assets}/data/{data}", "model=efficientnet", weights


@pytest.mark.slow
@pytest.mark.forks(False)
def test_digits():
    in_a_process("-m", "out=sweep").succeeded()
    assert result_of("sweep")["value"] >= 0.97


@pytest.mark.real_data
def test_flower_photos_are_all_read(assets):
    """Its sweep is that of Petals, and too long to run as well."""
    data = prepared(*flowers(assets, "flower_photos"), "problem.image_size=32")
    assert data.examples == {"train": 2936, "validation": 734, "test": 0}


@pytest.mark.real_data
def test_petals_to_a_submission(assets):
    # Smaller images save time. benchmarks/compare.py has the sweep at its full size.
    sweep = "hparams=linear_probe", "problem.image_size=160", "search.trials=3", "-m", "out=sweep"
    in_a_process(*flowers(assets, "petals"), *sweep).succeeded()
    result = result_of("sweep")
    assert result["metric"] == "macro_f1" and result["value"] >= 0.87
    evaluated = json.loads(in_a_process("evaluate", "sweep", "--json").succeeded().out)
    assert evaluated["metrics"] == pytest.approx(result["metrics"]["validation"], rel=1e-4)
    in_a_process("predict", "sweep", "-o", "submission.csv").succeeded()
    rows, sample = rows_of("submission.csv"), rows_of(assets / "data/petals/sample_submission.csv")
    assert sorted(row["id"] for row in rows) == sorted(row["id"] for row in sample)
    assert list(rows[0]) == ["id", "label"] and all(0 <= int(row["label"]) < 104 for row in rows)
