"""Runs that several tests export and serve, each with new examples and `predict`'s answers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from commands import rows_of, tpuexp
from made_tables import mixed_rows, save_table, table
from samples import class_folders, images, photo, save
from servers import b64


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """Each export and compression times two models, and no test needs an exact figure."""
    monkeypatch.setattr("tpuexp.training.costs._MIN_SECONDS", 0)


@dataclass
class Trained:
    run: Path
    output: str
    instances: list
    labels: list
    probabilities: np.ndarray

    def is_matched_by(self, predictions, tolerance=1e-4):
        assert [str(row[self.output]) for row in predictions] == self.labels
        found = [row["probabilities"] for row in predictions]
        np.testing.assert_allclose(found, self.probabilities, atol=tolerance)


def _trained(folder, overrides, new, output, instances):
    tpuexp(*overrides, f"out={folder}/run").succeeded()
    tpuexp("predict", folder / "run", new, "--probabilities", "-o", folder / "p.csv").succeeded()
    rows = rows_of(folder / "p.csv")
    odds = np.array([[float(v) for k, v in row.items() if "probability_" in k] for row in rows])
    assert np.ptp(odds[:, 0]) > 0.01, "answers that never vary would match anything"
    return Trained(folder / "run", output, instances, [row[output] for row in rows], odds)


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    colours = "red", "blue", (120, 125, 118), (150, 60, 160), (60, 150, 140)
    files = [folder / f"new/{number}.{'png' if number % 2 else 'jpg'}" for number in range(5)]
    for number, (file, colour) in enumerate(zip(files, colours, strict=True)):
        save(file, photo(colour, number, (30 + 20 * number, 41)), "PNG" if number % 2 else "JPEG")
    recipe = "model=cnn", "model.width=8", "hparams.test_flips=horizontal", "hparams.batch_size=8"
    overrides = *images(class_folders(folder / "photos")), *recipe, "hparams.epochs=6"
    return _trained(folder, overrides, folder / "new", "label", list(map(b64, files)))


@pytest.fixture(scope="session")
def table_run(tmp_path_factory):
    def rows(count, seed):
        return [
            {"Net size (cm)": row["size"], **{n: str(row[n]) for n in ("colour", "member", "day")}}
            | {"tags": row["tags"], "dear": "yes" if row["price"] > 1e6 + 500 else "no"}
            for row in mixed_rows(count, seed)
        ]

    folder, new = tmp_path_factory.mktemp("table"), rows(12, 1)
    new[1] |= {"colour": "mauve", "member": "TRUE", "day": "", "tags": "odd|new"}
    new[2] |= {"colour": " ? ", "day": "2024-03-01T00:30:00+02:00"}
    overrides = *table(save_table(folder / "t.csv", rows(300, 0)), "dear"), "hparams.epochs=3"
    instances = [row | {"Net size (cm)": row["Net size (cm)"] or None} for row in new]
    return _trained(folder, overrides, save_table(folder / "new.csv", new), "dear", instances)


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = [{"review": row["review"], "liked": row["liked"]} for row in mixed_rows(300)]
    texts = (
        "The plot was GOOD!",
        "awful,\u00a0 quite  awful 花",
        "\uff47\uff4f\uff4f\uff44 0123456",
        "?",
    )
    new = save_table(folder / "new.csv", [{"review": text, "other": 1} for text in texts])
    overrides = *table(save_table(folder / "t.csv", rows), "liked"), "hparams.epochs=2"
    return _trained(folder, overrides, new, "liked", list(texts))


@pytest.fixture(params=["image_run", "table_run", "text_run"])
def trained(request):
    return request.getfixturevalue(request.param)
