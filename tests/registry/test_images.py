import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from commands import QUICK, prepared, result_of, tpuexp, write
from samples import class_folders, ids_of, images, photo, save


def all_ids(data):
    return {name for split in data.splits.values() for name in ids_of(split)}


@pytest.mark.slow
def test_a_messy_folder_trains_and_its_empty_file_is_named_first(photos):
    save(photos / "red/grey.jpg", photo("red").convert("L"))
    save(photos / "red/clear.png", photo("red").convert("RGBA"), "PNG")
    save(photos / "red/really_png.jpg", photo("red"), "PNG")
    (photos / "red/empty.jpg").touch()
    write(photos / "red/README", "not a photo")
    for out in ("first", "from_the_cache"):
        printed = tpuexp(*images(photos), *QUICK, f"out={out}").succeeded().out
        assert printed.index("Skipped 1 unusable") < printed.index("Epoch 1")
        assert "red/empty.jpg: the file is empty" in printed and "README" not in printed
        assert sum(result_of(out)["examples"].values()) == 33


def test_photos_are_found_whatever_their_names_and_strays_are_not(photos):
    wanted = ["red/A.JPG", "red/b.JpEg", "red/花 (1).jpg", "red/2024/deep.jpg", "red/no_extension"]
    strays = ["red/._0.jpg", "__MACOSX/red/0.jpg", ".thumbnails/0.jpg", "cover.jpg"]
    for name in (*wanted, *strays):
        save(photos / name, photo("red"))
    write(photos / "red/Thumbs.db", "x")
    write(photos / "notes/todo.txt", "x")
    (photos / "red/loop").symlink_to(photos)
    os.mkfifo(photos / "red/pipe.jpg")
    data = prepared(*images(photos))
    assert all_ids(data) >= set(wanted) and len(all_ids(data)) == 35
    assert data.features.outputs["label"].classes == ["blue", "green", "red"]
    assert data.skipped == 0


def test_class_names_in_any_script_sort_naturally_and_accents_are_normalized():
    for name in ("10", "9", "薔薇", "ori\u0301n", "or\u00edn", os.fsdecode(b"caf\xe9")):
        for number in range(3):
            save(f"photos/{name}/{number}.jpg", photo("red", number))
    classes = prepared(*images("photos")).features.outputs["label"].classes
    assert classes == ["9", "10", "caf\\udce9", "or\u00edn", "薔薇"]


def test_linked_class_folders_are_followed(photos):
    Path("links").mkdir()
    for colour in ("red", "blue"):
        Path("links", colour).symlink_to(photos / colour)
    assert len(all_ids(prepared(*images("links")))) == 20


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("TrainSet", "valset", "Test data"),
        ("wrapper/train", "wrapper/valid", "wrapper/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_given_splits_are_kept(names):
    for name, each in zip(names, (5, 2, 1), strict=True):
        class_folders(f"photos/{name}", each)
    data = prepared(*images("photos"))
    assert data.examples == {"train": 15, "validation": 6, "test": 3}
    assert data.splits["test"].labelled
    assert all(name.startswith(names[1]) for name in ids_of(data.splits["validation"]))


@pytest.mark.parametrize("test", ["test", "test/unknown"])
def test_validation_is_drawn_from_train_and_test_photos_need_no_class(test):
    class_folders("photos/train")
    save(f"photos/{test}/a.jpg", photo("red"))
    data = prepared(*images("photos"))
    assert data.examples == {"train": 24, "validation": 6, "test": 1}
    assert not data.splits["test"].labelled


def test_train_can_be_a_class(photos):
    (photos / "red").rename(photos / "train")
    assert prepared(*images(photos)).features.outputs["label"].classes == ["blue", "green", "train"]


def test_a_class_with_no_training_photos_draws_a_warning(notices):
    class_folders("photos/train")
    class_folders("photos/val", 1)
    Path("photos/val/red").rename("photos/val/Red")
    prepared(*images("photos"))
    assert "No training photos for the class Red" in notices


def test_a_layout_that_may_be_misread_draws_a_warning(notices):
    class_folders("odd/first", 3)
    class_folders("odd/second", 3)
    prepared(*images("odd"))
    assert "first is taken as one class" in notices[0] and "(first, second)" in notices[-1]
    Path("odd/first").rename("odd/train")
    Path("odd/second").rename("odd/val")
    prepared(*images("odd"), "problem.validation_fraction=0.5")
    assert any("problem.validation_fraction is unused" in notice for notice in notices)
    for folder in Path("odd/val").iterdir():
        folder.rename(folder.with_name(folder.name.title()))
    tpuexp(*images("odd")).refused("'Blue'. Did you mean blue?")


def test_a_broken_link_is_skipped(photos):
    (photos / "red/gone.jpg").symlink_to("nothing")
    (photos / "red/self.jpg").symlink_to("self.jpg")
    assert prepared(*images(photos)).skipped == 2


def test_folders_that_cannot_train_say_why(photos):
    Path("empty").mkdir()
    tpuexp(*images("empty")).refused("no photos")
    tpuexp(*images(photos / "red")).refused("have no classes")
    shutil.copytree(photos / "red", "one/red")
    tpuexp(*images("one")).refused("only one class")
    for colour in ("red", "blue"):
        save(f"few/{colour}/0.png", Image.new("RGB", (4, 4), colour), "PNG")
    tpuexp(*images("few")).refused("no labelled examples to validate on")
