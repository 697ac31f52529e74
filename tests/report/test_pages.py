import base64
import io
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tpuexp.core import events

from browser import cells, opened, traces
from commands import history_of, result_of, rows_of, tpuexp, trials_of, write
from made_tables import mixed_rows, save_table, table
from samples import images, photo, save

pytestmark = [pytest.mark.forks, pytest.mark.reports]

MARKUP = "<img src=x onerror=alert(1)>[bold red]"
SCRIPT = "</script><a href='http://127.0.0.1:9/'>[/x]{{7*7}}</a>"


def error_analysis_of(folder):
    return json.loads(Path(folder, "findings.json").read_text())["outputs"]


def assert_scores_are_the_results(page, folder):
    result = result_of(folder)
    assert page.inner_text("#value") == f"{result['value']:.4f}"
    shown = {name: float(value) for name, value, *_ in cells(page, "#metrics")}
    assert shown == result["metrics"]["validation"]


@pytest.fixture
def mislabelled():
    """Two validation photos of the class with the odd name are blue."""
    for split, count in (("train", 10), ("val", 4)):
        for name, colour in ((MARKUP, "red"), ("blue", "blue"), ("green", "green")):
            for number in range(count):
                save(f"photos/{split}/{name}/{number}.jpg", photo(colour, 100 * count + number))
    for number in range(2):
        save(f"photos/val/{MARKUP}/wrong{number}.jpg", photo("blue", 50 + number))
    return images("photos")


@pytest.mark.slow
def test_error_analysis_lists_the_mistakes_of_predict_most_confident_first(quick_run):
    from sklearn.datasets import load_digits

    tpuexp("predict", "run", "validation", "--probabilities", "-o", "p.csv").succeeded()
    truth, found = load_digits().target, error_analysis_of("run")["label"]
    wrong = [row for row in rows_of("p.csv") if int(row["label"]) != truth[int(row["id"])]]
    wrong.sort(key=lambda row: -float(row[f"probability_{row['label']}"]))
    expected = [(row["id"], str(truth[int(row["id"])]), row["label"]) for row in wrong[:24]]
    assert [(m["id"], m["truth"], m["predicted"]) for m in found["mistakes"]] == expected
    assert sum(n for true, guess, n in found["confusion"] if true != guess) == len(wrong) > 0
    assert sum(part["examples"] for part in found["calibration"]) == 359


@pytest.mark.slow
def test_a_photo_in_the_gallery_is_the_one_that_its_id_names(mislabelled, backbone):
    model = "model=resnet", f"model.weights={backbone}", "hparams=linear_probe"
    printed = tpuexp(*mislabelled, *model, "hparams.learning_rate=0.1", "out=run").succeeded().out
    assert MARKUP[:24] in printed
    mistakes = error_analysis_of("run")["label"]["mistakes"]
    assert {m["id"] for m in mistakes} == {f"val/{MARKUP}/wrong{n}.jpg" for n in range(2)}
    for mistake in mistakes:
        picture = Image.open(io.BytesIO(base64.b64decode(mistake["inputs"]["image"]["base64"])))
        assert np.array(picture).mean(axis=(0, 1)).argmax() == 2


def test_report_is_written_again_anywhere_but_never_over_another_file(quick_run):
    Path("run/report.html").unlink()
    shutil.move("run", "moved")
    assert "moved/report.html" in tpuexp("report", "moved").succeeded().out
    write("report.html", "mine")
    shutil.copytree("moved", "other")
    tpuexp("report", "moved", "other").refused("would be overwritten")
    tpuexp("report", "nowhere").refused("does not exist")
    assert Path("report.html").read_text() == "mine"


@pytest.mark.extras
def test_the_page_of_an_image_run(mislabelled):
    stages = "hparams.stages.warm.epochs=2", "hparams.epochs=6"
    tpuexp(*mislabelled, "model=linear", *stages, "out=run").succeeded()
    with opened("run/report.html") as page:
        assert_scores_are_the_results(page, "run")
        curve = next(t for t in traces(page) if t["axes"] == ["epoch", "accuracy"])
        assert curve["y"] == [row["validation"]["accuracy"] for row in history_of("run")]
        assert "stage: warm" in page.text_content(".plot .infolayer")
        assert page.locator(".gallery .truth").all_inner_texts() == [MARKUP] * 2
        assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [16, 16]
        assert cells(page, ".pairs") == [[MARKUP, "blue", "2", "6"]]
        assert MARKUP[:25] + "…" in page.locator(".matrix .ytick").all_text_contents()
        page.click(".classes th:text-is('precision')")
        assert cells(page, ".classes")[0][0] == "blue"
        page.click(".classes th:text-is('recall')")
        assert cells(page, ".classes")[0][0] == MARKUP
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    with opened("run/report.html", "dark") as page:
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.extras
def test_the_page_of_a_table_run_with_an_output_of_each_kind():
    rows = mixed_rows(200)
    for number, row in enumerate(rows):
        row |= {MARKUP: SCRIPT if number % 2 else "plain", "noise": SCRIPT if number % 3 else "b"}
    outputs = "[noise,price,labels,history]"
    arguments = *table(save_table("t.csv", rows), outputs), "hparams.epochs=2", "out=run"
    printed = tpuexp(*arguments, "problem.features.history.type=timeseries").succeeded().out
    assert MARKUP in printed and SCRIPT[:24] in printed
    by_id, found = {row["order_id"]: row for row in rows}, error_analysis_of("run")
    assert [f["kind"] for f in found.values()] == ["classes", "numbers", "other", "series"]
    for name, truth, _ in found["price"]["points"]:
        assert truth == pytest.approx(by_id[name]["price"])
    for mistake in found["noise"]["mistakes"]:
        own = by_id[mistake["id"]]
        shown = [mistake["inputs"][column] for column in (MARKUP, "colour", "day")]
        assert [mistake["truth"], *shown] == [
            own["noise"],
            own[MARKUP],
            own["colour"],
            str(own["day"]),
        ]
    with opened("run/report.html") as page:
        assert_scores_are_the_results(page, "run")
        assert MARKUP in page.locator(".examples th").all_text_contents()
        assert any(SCRIPT in row for row in cells(page, ".examples"))
        assert page.locator("main a, main img").count() == 0
        assert {"forecast", "histogram"} <= {trace["name"] for trace in traces(page)}


@pytest.mark.extras
def test_the_page_of_a_sweep_and_of_its_runs_compared():
    space = "hparams.learning_rate=1e30,0.001,0.01", "model.width=4,8,16"
    goals = "search.metric=[accuracy,parameters]"
    tpuexp("model=mlp", "hparams.epochs=2", *space, goals, "-m", "out=sweep").succeeded()
    result, trials = result_of("sweep"), trials_of("sweep")
    with opened("sweep/report.html", "dark") as page:
        page.set_viewport_size({"width": 700, "height": 900})
        page.wait_for_selector(".plot svg[width='644']")  # redrawn between the margins
        assert min(plot.bounding_box()["height"] for plot in page.locator(".plot").all()) > 200
        assert page.inner_text("#value") == f"{result['value']:.4f}"
        assert page.inner_text("#diverged") == str(result["trials"]["diverged"]) == "3"
        board = cells(page, ".leaderboard")
        assert int(board[0][0]) == result["best_trial"]
        assert sorted(row[:3] for row in board) == [
            [t["number"], t["state"], t["value"]] for t in trials
        ]
        drawn = {(t["name"], t["axes"][0]): t for t in traces(page)}
        assert drawn["diverged", "learning_rate"]["x"] == [2] * 3
        assert drawn["bar", "importance"]["y"][0] == "learning_rate"
        assert len(drawn["on the front", "parameters"]["x"]) == len(result["pareto_front"])
        command = page.inner_text(".repeat").split()
    tpuexp(*command[1:], "hparams.epochs=3", "out=longer").succeeded()
    assert history_of("longer")[0]["step"] == history_of("sweep/best")[0]["step"]
    assert Path("sweep/best/report.html").exists()

    tpuexp("report", "sweep", "longer").succeeded()
    with opened("report.html") as page:
        assert cells(page, "#differences") == [["hparams.epochs", "2", "3"]]
        assert [len(t["y"]) for t in traces(page) if t["axes"][1] == "validation loss"] == [2, 3]


@pytest.mark.extras
def test_an_unfinished_run_has_a_page():
    def interrupt(event):
        if isinstance(event, events.EpochEnded) and event.epoch == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with events.listening(interrupt):
        assert tpuexp("model=linear", "out=run").code == 130
    with opened("run/report.html") as page:
        assert page.inner_text("#status").startswith("Unfinished: interrupted at step 46")
        assert_scores_are_the_results(page, "run")
