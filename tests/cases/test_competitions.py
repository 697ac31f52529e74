"""A competition's photos: a CSV of ids, a folder for each split, and a sample submission."""

from pathlib import Path

import pytest

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
from tpuexp.deploy.submission import SampleSubmission
from tpuexp.registry.features.scalar.binary import Binary

from commands import prepared, result_of, rows_of, tpuexp, write
from made_tables import save_table
from samples import COLOURS, photo, save

NAMES = list(COLOURS)
TRAIN = "problem=table", "problem.path=train.csv", "problem.features.id.size=8"
QUICK = "model=linear", "hparams.epochs=8", "hparams.learning_rate=0.02", "hparams.batch_size=8"


def colour_of(split, number):
    """Both splits number their photos from 0, and the same number is another colour."""
    return NAMES[(number + (split == "test")) % len(NAMES)]


def competition(folder="{}", extension="", labels=lambda colour: colour):
    for split, count in (("train", 42), ("test", 9)):
        for number in range(count):
            save(f"{folder.format(split)}/{number}.jpg", photo(colour_of(split, number), number))
    rows = [{"id": f"{n}{extension}", "label": labels(colour_of("train", n))} for n in range(42)]
    save_table("train.csv", rows)
    return [f"{number}{extension}" for number in (5, 0, 8, 2, 7, 1, 3, 6, 4)]


def truth(ids):
    return [colour_of("test", int(Path(own).stem)) for own in ids]


@pytest.mark.parametrize(
    ("folder", "extension", "root"),
    [
        ("{}_images", "", []),
        ("images/{0}/{0}", ".jpg", []),
        ("{}", ".jpg", ["problem.media_root=train"]),
        ("data/{}-jpg", "", ["problem.media_root=data"]),
    ],
)
@pytest.mark.slow
def test_each_split_has_its_folder_and_predictions_follow_the_sample(folder, extension, root):
    ids = competition(folder, extension)
    save_table("sample_submission.csv", [{"id": own, "Guess": NAMES[0]} for own in ids])
    test = "problem.test_path=sample_submission.csv"
    tpuexp(*TRAIN, *QUICK, "problem.target=label", test, *root, "out=run").succeeded()
    wanted = [{"id": own, "Guess": label} for own, label in zip(ids, truth(ids), strict=True)]
    photos = folder.format("test")
    for data in ([], ["sample_submission.csv"], [photos, "--like", "sample_submission.csv"]):
        tpuexp("predict", "run", *data, "-o", "p.csv").succeeded()
        assert rows_of("p.csv") == wanted
    tpuexp("predict", "run", photos, "-o", "p.csv").succeeded()
    assert {row["id"]: row["label"] for row in rows_of("p.csv")} == dict(
        zip(ids, truth(ids), strict=True)
    )
    tpuexp("evaluate", "run", photos).refused("also needs label")

    save_table("classes.csv", [{"name": own} | dict.fromkeys(NAMES[::-1], 0.3) for own in ids])
    tpuexp("predict", "run", photos, "--like", "classes.csv", "-o", "p.csv").succeeded()
    rows = rows_of("p.csv")
    assert list(rows[0]) == ["name", *NAMES[::-1]]
    assert [max(NAMES, key=lambda name: float(row[name])) for row in rows] == truth(ids)


@pytest.mark.slow
def test_several_labels_are_predicted_and_a_samples_own_labels_are_not_scored():
    ids = competition(labels=lambda colour: colour if colour == NAMES[0] else f"{colour} other")
    save_table("sample_submission.csv", [{"id": own, "label": "other"} for own in ids])
    keys = "problem.features.label.type=set", "problem.test_path=sample_submission.csv"
    tpuexp(*TRAIN, *QUICK, "problem.target=label", *keys, "out=run").succeeded()
    assert "test" not in result_of("run")["metrics"]
    tpuexp("predict", "run", "-o", "p.csv").succeeded()
    wanted = [{colour} if colour == NAMES[0] else {colour, "other"} for colour in truth(ids)]
    assert [set(row["label"].split()) for row in rows_of("p.csv")] == wanted


def test_the_sample_is_not_overwritten_by_any_name():
    Path("link.csv").hardlink_to(write("s.csv", "id,label\n1,0\n"))
    for name in ("s.csv", "link.csv"):
        tpuexp("predict", "run", "--like", "s.csv", "-o", name).refused("overwrite the sample")


def test_two_folders_that_fit_are_not_guessed_between():
    competition("{}_small")
    competition("{}_large")
    tpuexp("prepare", *TRAIN, "problem.target=label").refused("train_large", "train_small")
    assert prepared(*TRAIN, "problem.target=label", "problem.media_root=train_small").examples


def arranged(sample, rows, ids=("id",), probabilities=False):
    output = Binary(classes=["no", "yes"], counts=[1, 1])
    header = [*ids, "sold", "probability_no", "probability_yes"]
    found = SampleSubmission.read(str(write("s.csv", sample)))
    features = Features({}, {"sold": output}, ids)
    return list(found.arrange([header, *rows], features, probabilities=probabilities))[1:]


def test_a_sample_says_whether_it_wants_a_label_or_a_probability(notices):
    rows = [["a", "yes", 0.2, 0.8], ["b", "no", 0.9, 0.1]]
    assert arranged("\ufeffID,x\r\nb,0\r\na,0\r\n\r\n", rows) == [["b", "no"], ["a", "yes"]]
    assert arranged("id,x\nb,0.5\na,0.5\n", rows) == [["b", 0.1], ["a", 0.8]]
    assert arranged("id,x\n \nb,5e-01\n", rows) == [["b", 0.1]]
    assert arranged("sold,id\n0,b\n", rows, probabilities=True) == [[0.1, "b"]]
    assert arranged("n,x\n1,0\n2,0\n", [row[1:] for row in rows], ()) == [["1", "yes"], ["2", "no"]]
    assert arranged("id,x\na,0\nc,0\n", rows) == [["a", "yes"], ["c", "0"]]
    assert any("1 of the 2 ids in s.csv have no prediction" in notice for notice in notices)


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ("id,x\nc,0\nd,0\n", "have no prediction"),
        ("id,x\nc,0\n", "have no prediction"),
        ("id,x,y\na,0,0\n", "no target and no class"),
        ("id;x\na;0\n", "is no sample submission"),
        ("sep=,\nid,x\na,0\n", "is no sample submission"),
        ("", "is no sample submission"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(sample, words):
    with pytest.raises(UserError, match=words):
        arranged(sample, [["a", "yes", 0.2, 0.8]])
