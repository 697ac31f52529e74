import shutil
from pathlib import Path

import numpy as np
import pytest

from tpuexp.report.advice import advice_for_study
from tpuexp.report.page import sweep_figures
from tpuexp.report.page.render import advice_for
from tpuexp.report.views import RunView, StudyView
from tpuexp.runs.result import TrialRecord
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.space import Choices, Interval

from commands import QUICK, composed, planned, result_of, tpuexp
from made_tables import save_table, table
from samples import class_folders, images

pytestmark = [pytest.mark.forks, pytest.mark.reports]


def advice_after(*arguments):
    """The advice by topic. Each is also printed and in the page, and its overrides are valid."""
    shutil.rmtree("run", ignore_errors=True)
    printed, advice = tpuexp(*arguments, "out=run").succeeded().out, advice_for(Path("run"))
    for piece in advice:
        assert piece.topic in printed and piece.topic in Path("run/report.html").read_text()
        planned(*(word for word in (*arguments, *piece.overrides) if word != "-m"))
    return {piece.topic: piece.overrides for piece in advice}


def points(count, label):
    random = np.random.default_rng(0)
    rows = [dict(zip("abcd", row.round(4), strict=True)) for row in random.normal(size=(count, 4))]
    rows = [row | {"y": "yes" if label(row, random) else "no"} for row in rows]
    plain = [f"problem.features.{name}.encoder=standard" for name in "abcd"]
    return *table(save_table("points.csv", rows), "y"), *plain


@pytest.mark.slow
def test_a_healthy_run_gets_no_advice():
    assert advice_after() == {}


@pytest.mark.slow
def test_overfitting():
    noisy = points(200, lambda row, random: row["a"] + random.normal() > 0)
    long = "hparams.epochs=60", "hparams.learning_rate=0.02", "hparams.dropout=0"
    overrides = advice_after(*noisy, *long, "model=mlp", "hparams.weight_decay=0")["Overfitting"]
    assert [word.partition("=")[0] for word in overrides[:2]] == [
        "hparams.dropout",
        "hparams.weight_decay",
    ]
    assert "Overfitting" not in advice_after(*noisy, *long, "model=linear")


@pytest.mark.slow
def test_underfitting():
    crossed = (*points(1000, lambda row, _: row["a"] * row["b"] > 0), "hparams.epochs=10")
    assert "model=mlp" in advice_after(*crossed, "model=linear")["Underfitting"]
    assert "Underfitting" not in advice_after(*crossed, "model=mlp")


@pytest.mark.slow
def test_still_improving():
    assert advice_after(*QUICK, "hparams.learning_rate=0.003")["Still improving"] == (
        "hparams.epochs=4",
    )
    assert "Still improving" not in advice_after("model=linear", "hparams.epochs=20")


@pytest.mark.slow
def test_rare_classes():
    hidden = (*points(2000, lambda row, random: row["a"] + random.normal() > 2.3), "model=linear")
    hidden = (*hidden, "hparams.epochs=10")
    overrides = advice_after(*hidden)["Rare classes"]
    assert overrides == ("problem.features.y.threshold=macro_f1",)
    before = result_of("run")["metrics"]["validation"]["macro_f1"]
    assert "Rare classes" not in advice_after(*hidden, *overrides)
    assert result_of("run")["metrics"]["validation"]["macro_f1"] > before
    trees = *hidden[:3], "problem.features.y.type=category", "model=boosted_trees"
    assert advice_after(*trees) == {"Rare classes": ("hparams.class_weights=sqrt_balanced",)}
    easy = class_folders("photos", 40)
    for file in sorted(easy.glob("red/*"))[5:]:
        file.unlink()
    assert "Rare classes" not in advice_after(*images(easy), "model=linear")


@pytest.mark.slow
def test_duplicates_across_splits():
    class_folders("photos/train")
    class_folders("photos/val", 4, seed=50)
    arguments = *images("photos"), *QUICK
    assert "Duplicates across splits" not in advice_after(*arguments)
    for number in range(3):
        shutil.copy(f"photos/train/red/{number}.jpg", f"photos/val/red/copy{number}.jpg")
    overrides = advice_after(*arguments)["Duplicates across splits"]
    assert "3 of 15 validation examples" in Path("run/report.html").read_text()
    assert "Duplicates across splits" not in advice_after(*arguments, *overrides)
    assert result_of("run")["examples"] == {"train": 27, "validation": 15, "test": 0}
    assert RunView(Path("run")).error_analysis["label"]["trained_on"] == [10, 10, 7]


@pytest.mark.slow
def test_rows_that_repeat_naturally_are_not_duplicates():
    rows = [
        {"a": "xyz"[n % 3], "b": "pq"[n % 2], "y": "no" if n % 6 else "yes"} for n in range(300)
    ]
    assert "Duplicates across splits" not in advice_after(
        *table(save_table("t.csv", rows), "y"), *QUICK
    )


@pytest.mark.slow
def test_a_best_value_at_the_edge_of_a_grid():
    advice = advice_after(*QUICK, "hparams.learning_rate=1e-5,1e-4,1e-3", "-m")
    assert advice["At the edge"] == ("hparams.learning_rate=choice(0.0001, 0.001, 0.01)",)


def study_of(key, domain, values, score_of):
    """With a second key, which has no effect."""
    folder, random = SweepFolder(Path("sweep")), np.random.default_rng(0)
    folder.start(composed().experiment.to_config())
    space = {key: domain, "hparams.warmup": Interval(0.1, 0.5)}
    trials = [
        TrialRecord(
            number,
            "complete",
            {key: value, "hparams.warmup": random.uniform(0.15, 0.45)},
            {"accuracy": score_of(value)},
        )
        for number, value in enumerate(values)
    ]
    ranked = sorted(trials, key=lambda trial: -trial.measures["accuracy"])
    return StudyView("", folder, {"accuracy": "maximize"}, None, space, trials, ranked, [])


RATES = "hparams.learning_rate", Interval(1e-4, 1e-2, "log"), np.geomspace(1e-4, 1e-2, 24).tolist()
DROPOUTS = "hparams.dropout", Interval(0.0, 0.5), np.linspace(0, 0.5, 24).tolist()
WIDTHS = "model.width", Choices((8, 16, 32)), [8, 16, 32]


@pytest.mark.parametrize(
    ("swept", "score_of", "wider"),
    [
        (RATES, lambda rate: rate, "tag(log, interval(0.0001, 0.1))"),
        (RATES, lambda rate: -rate, "tag(log, interval(1e-05, 0.01))"),
        (RATES, lambda rate: -abs(rate - 1e-3), None),
        (DROPOUTS, lambda share: share, "interval(0.0, 0.75)"),
        (DROPOUTS, lambda share: -share, None),
        (WIDTHS, lambda width: width, "choice(16, 32, 64)"),
        (WIDTHS, lambda width: 1.0, None),
    ],
    ids=["above", "below", "inside", "linear", "at a limit", "whole", "tied"],
)
def test_a_range_is_widened_only_where_the_best_lie_at_an_end_that_can_move(swept, score_of, wider):
    advice = advice_for_study(study_of(*swept, score_of))
    whole_space = f"{swept[0]}={wider}", "hparams.warmup=interval(0.1, 0.5)"
    assert [piece.overrides for piece in advice] == ([whole_space] if wider else [])


def test_the_key_that_decides_the_score_is_the_important_one():
    (bars,) = sweep_figures.importances(study_of(*RATES, lambda rate: -abs(rate - 1e-3)))["data"]
    assert bars["y"] == ["learning_rate", "warmup"] and bars["x"][0] > 0.7
