import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from commands import QUICK, model_of, result_of, rows_of, tpuexp, trials_of
from samples import class_folders, images, photo, save

pytestmark = pytest.mark.forks


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inference")
    photos = class_folders(folder / "photos")
    tpuexp(*images(photos), "model=linear", f"out={folder}/run").succeeded()
    return folder


@pytest.fixture
def run(shared):
    """A copy of the shared run, which the test may change."""
    return shutil.copytree(shared / "run", "run")


@pytest.fixture
def trained_photos(shared):
    """The run's own data, which is restored after the test."""
    backup = shutil.copytree(shared / "photos", Path("backup").absolute())
    yield shared / "photos"
    shutil.rmtree(shared / "photos", ignore_errors=True)
    shutil.move(backup, shared / "photos")


def test_a_copied_run_predicts_new_photos_without_its_data_or_cache(run, trained_photos, own_cache):
    shutil.move(run, "elsewhere")
    shutil.rmtree(trained_photos)
    expected = {"007.png": "red", "a, b/花.jpg": "green", "z.JPG": "blue"}
    for name, colour in expected.items():
        save(f"new/{name}", photo(colour, size=(50, 70)))
    tpuexp("predict", "elsewhere", "new", "-o", "out/all.csv").succeeded()
    assert rows_of("out/all.csv") == [{"id": i, "label": c} for i, c in expected.items()]
    tpuexp("predict", "elsewhere", "new/z.JPG", "-o", "one.csv").succeeded()
    assert rows_of("one.csv") == [{"id": "z.JPG", "label": "blue"}]
    tpuexp("evaluate", "elsewhere").refused("no file or folder", "give its path")


def test_the_saved_model_takes_pixels_and_gives_the_probabilities_of_the_file(run):
    save("new/a.png", image := photo((120, 125, 118), size=(16, 16)), "PNG")
    tpuexp("predict", run, "new", "--probabilities", "-o", "p.csv").succeeded()
    (row,) = rows_of("p.csv")
    written = [float(row[f"probability_{colour}"]) for colour in ("blue", "green", "red")]
    np.testing.assert_allclose(written, model_of(run)(np.array(image)[None])[0], atol=1e-5)


def test_reported_metrics_equal_scikit_learns_on_the_predictions():
    from sklearn.datasets import load_digits

    tpuexp(*QUICK, "hparams.label_smoothing=0.2", "out=run").succeeded()
    tpuexp("predict", "run", "validation", "--probabilities", "-o", "p.csv").succeeded()
    rows = rows_of("p.csv")
    truth = load_digits().target[[int(row["id"]) for row in rows]]
    odds = np.array([[float(row[f"probability_{digit}"]) for digit in range(10)] for row in rows])
    reported = result_of("run")["metrics"]["validation"]
    assert reported["loss"] == pytest.approx(metrics.log_loss(truth, odds), rel=1e-5)
    guesses = [int(row["label"]) for row in rows]
    assert reported["macro_f1"] == pytest.approx(metrics.f1_score(truth, guesses, average="macro"))


def test_new_class_folders_are_scored_by_the_runs_classes(run):
    class_folders("new", 2, seed=50)
    shutil.rmtree("new/blue")
    save("new/red/odd.jpg", photo("green"))
    evaluated = json.loads(tpuexp("evaluate", run, "new", "--json").succeeded().out)
    assert (evaluated["examples"], evaluated["metrics"]["accuracy"]) == (5, 0.8)
    Path("new/red").rename("new/reds")
    tpuexp("evaluate", run, "new").refused("Did you mean red?")


@pytest.mark.slow
def test_a_cell_that_would_run_as_a_formula_is_escaped_unless_told_not_to(run):
    save("new/=1+1.jpg", photo("red"))
    assert "--verbatim" in tpuexp("predict", run, "new", "-o", "p.csv").succeeded().out
    assert rows_of("p.csv")[0]["id"] == "'=1+1.jpg"
    tpuexp("predict", run, "new", "--verbatim", "-o", "p.csv").succeeded()
    assert rows_of("p.csv")[0]["id"] == "=1+1.jpg"


def test_changed_data_is_not_passed_off_as_the_validation_split(run, trained_photos, own_cache):
    save(trained_photos / "red/new.jpg", photo("red"))
    tpuexp("evaluate", run).refused("data has changed")


def test_usage_errors_are_explained(run, photos):
    tpuexp("predict", run, "-o", "p.csv").refused("no test split", "--split validation")
    tpuexp("predict", run).refused("-o")
    tpuexp("predict", run, "validation", "-o", "photos").refused("not a plain file")
    tpuexp("predict", run, "photos", "-o", "photos/red/0.jpg").refused("CSV")
    for split in ("train", "val"):
        class_folders(f"both/{split}", 1)
    tpuexp("evaluate", run, "both").refused("both/val")
    tpuexp("evaluate", "photos").refused("not a run or sweep folder")
    Path(run, "model.keras").write_bytes(b"x")
    tpuexp("predict", run, "validation", "-o", "p.csv").refused("Cannot load")
    assert not Path("p.csv").exists()
    Path(run, "result.json").write_text('{"format": 2}')
    tpuexp("evaluate", run).refused("newer tpuexp")


@pytest.mark.slow
def test_a_sweeps_best_few_are_averaged():
    from sklearn.datasets import load_digits

    def log_odds(run, *options):
        tpuexp("predict", run, "validation", "--probabilities", *options, "-o", "p.csv").succeeded()
        rows = rows_of("p.csv")
        return np.log([[float(row[f"probability_{d}"]) for d in range(10)] for row in rows])

    tpuexp(*QUICK, "hparams.learning_rate=1e-5,0.01,0.03", "-m", "out=sweep").succeeded()
    good = [t["number"] for t in trials_of("sweep") if float(t["hparams.learning_rate"]) > 1e-5]
    mean = np.exp(sum(log_odds(f"sweep/trials/{number}") for number in good) / 2)
    averaged = np.exp(log_odds("sweep", "--average", "2"))
    np.testing.assert_allclose(averaged, mean / mean.sum(axis=1, keepdims=True), atol=1e-5)
    truth = load_digits().target[[int(row["id"]) for row in rows_of("p.csv")]]
    evaluated = json.loads(tpuexp("evaluate", "sweep", "--average", "2", "--json").out)
    assert evaluated["metrics"]["loss"] == pytest.approx(metrics.log_loss(truth, averaged), 1e-4)
    tpuexp("evaluate", "sweep", "--average", "4").refused("best 3 trials", "search.keep")
    tpuexp("evaluate", "sweep/best", "--average", "2").refused("one run")
