"""`predict` says when new data does not look like the training data, and only then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from commands import tpuexp
from made_tables import mixed_rows, save_table, table
from samples import class_folders, images, photo, save

WARNING = "does not look like the training data"
UNTRAINED = "model=linear", "hparams.epochs=1"


def rows(count, seed):
    """Training has a column that is mostly missing, and one whose values seldom come again."""
    random = np.random.default_rng(seed)
    names = "order_id", "size", "colour", "member", "day", "review", "tags", "point", "history"
    return [
        {name: row[name] for name in (*names, "price")}
        | {"rebate": round(random.normal(), 2) if random.random() < 0.2 else ""}
        | {"street": f"s{random.integers(3 if random.random() < 0.3 else 400)}x"}
        for row in mixed_rows(count, seed)
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfamiliar")
    data = table(save_table(folder / "rows.csv", rows(200, 1)), "price")
    encoders = [f"problem.features.{name}.encoder=bag" for name in ("review", "history")]
    tpuexp(*data, *encoders, *UNTRAINED, f"out={folder}/run").succeeded()
    return folder / "run"


@pytest.fixture
def stored_run(run):
    """The run as it was before runs measured their own data."""
    manifest = Path(shutil.copytree(run, "stored"), "manifest.json")
    content = json.loads(manifest.read_text())
    content["data"].pop("mismatches", None)
    manifest.write_text(json.dumps(content))
    return manifest.parent


def warnings_of(run, data, command="predict"):
    output = ("-o", "p.csv") if command == "predict" else ()
    text = tpuexp(command, run, data, *output).succeeded().out.partition(WARNING)[2]
    lines = (line.strip().partition(": ") for line in text.splitlines() if line.startswith("  "))
    found = {}
    for name, _, how in lines:
        found[name] = found.get(name, "") + how
    return found


def changed(count=60):
    changes = {
        "size": "",
        "colour": "rouge",
        "member": "maybe",
        "day": "1970-01-01",
        "review": "le film était " * 20,
        "point": "100 200 300",
        "history": "0.5 " * 50,
        "rebate": 900,
    }
    return save_table("changed.csv", [row | changes for row in rows(count, 2)])


def test_columns_that_are_now_missing_unseen_or_out_of_range_are_named(run):
    found = warnings_of(run, changed())
    assert "100% are missing" in found["size"]
    assert "does not know, such as 'rouge'" in found["colour"] and "maybe" in found["member"]
    assert "outside the training range" in found["day"] and "outside" in found["point"]
    assert "tokens that the model does not know" in found["review"]
    assert "twice as long" in found["review"] and "twice as long" in found["history"]
    assert "such as 900" in found["rebate"]
    assert not found.keys() & {"street", "tags"}


@pytest.mark.slow
def test_a_stored_run_warns_from_its_fitted_statistics_when_it_evaluates(stored_run):
    found = warnings_of(stored_run, changed(), "evaluate")
    assert found.keys() >= {"size", "colour", "member", "day", "review", "point", "history"}
    assert not found.keys() & {"street", "tags"}


@pytest.mark.slow
def test_data_like_the_training_data_and_a_few_odd_rows_raise_no_alarm(run, stored_run):
    assert warnings_of(run, save_table("alike.csv", rows(40, 3))) == {}
    assert warnings_of(stored_run, "alike.csv") == {}
    assert warnings_of(run, changed(3)) == {}


def recordings(root, rate, each):
    for pitch in (440, 6000):
        Path(root, str(pitch)).mkdir(parents=True)
        for number in range(each):
            tone = np.sin(np.arange(rate // 10) * 2 * np.pi * (pitch + number) / rate)
            soundfile.write(f"{root}/{pitch}/{number}.wav", tone / 2, rate)
    return root


@pytest.mark.slow
def test_recordings_at_a_lower_sample_rate_get_a_notice():
    data = "problem=audio", f"problem.path={recordings('train', 16_000, 5)}"
    tpuexp(*data, *UNTRAINED, "problem.features.audio.encoder=bag", "out=run").succeeded()
    found = warnings_of("run", recordings("phone", 8000, 1))
    assert "below 16,000 Hz, such as 8,000 Hz" in found.get("audio", "")
    assert warnings_of("run", recordings("alike", 16_000, 6)) == {}


@pytest.mark.slow
def test_photos_of_another_size_or_depth_get_a_notice():
    tpuexp(*images(class_folders("photos")), *UNTRAINED, "out=run").succeeded()
    assert warnings_of("run", class_folders("alike", seed=50)) == {}
    for number in range(12):
        save(f"small/{number}.jpg", photo("red", number, (6, 6)))
    assert "under 8 pixels" in warnings_of("run", "small")["image"]
    save("deep/0.png", Image.fromarray(np.full((20, 20), 900, np.uint16)), "PNG")
    assert "more than 8 bits" in warnings_of("run", "deep")["image"]


@pytest.mark.slow
def test_a_plugins_type_names_its_own_mismatches(scratch_registry):
    from tpuexp import Mismatch, feature_type, register

    @register("count")
    class Count(feature_type("input", "number")):
        def mismatches(self, values):
            yield Mismatch("are fractions", np.mean([value % 1 > 0 for value in values]))

    def counts(name, step):
        return save_table(name, [{"visits": n % 9 * step, "y": n / 7} for n in range(40)])

    data = *table(counts("rows.csv", 1), "y"), "problem.features.visits.type=count"
    tpuexp(*data, *UNTRAINED, "out=run").succeeded()
    assert (
        "are fractions. In training, none" in warnings_of("run", counts("new.csv", 0.9))["visits"]
    )
