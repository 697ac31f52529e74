"""Tables that name their photos or recordings by an id."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from commands import prepared, rows_of, tpuexp, write
from made_tables import save_table, stored, table
from samples import ids_of, photo, save

HEX = [f"0a{number}b2c" for number in range(10)]
PADDED = [f"{number:03d}" for number in range(5, 15)]
PLAIN = [str(number) for number in range(5, 15)]


def colour_of(position):
    return ("red", "blue")[position % 2]


def labelled(ids, files=None, folder="photos", column="id", path="t.csv", **others):
    """Write a table and its photos, in two formats."""
    for position, name in enumerate(files or ids):
        suffix, kind = (".jpg", "JPEG") if position % 3 else (".PNG", "PNG")
        save(Path(folder, name + suffix), photo(colour_of(position), position), kind)
    rows = [
        {**{key: cells[n] for key, cells in others.items()}, column: name, "label": colour_of(n)}
        for n, name in enumerate(ids)
    ]
    return table(save_table(path, rows), "label")


def assert_photos_are_found(data, ids, column="id"):
    assert data.features.inputs[column].name == "image"
    assert (data.features.id_columns, data.skipped) == ((column,), 0)
    colours = {}
    for split in data.splits.values():
        for name, pixels in zip(ids_of(split), stored(split, column), strict=True):
            colours[name] = "red" if pixels[0] > pixels[2] else "blue"
    assert colours == {name: colour_of(position) for position, name in enumerate(ids)}


@pytest.mark.parametrize(
    ("ids", "files"),
    [
        (HEX, HEX),
        (PADDED, PADDED),
        (PLAIN, PLAIN),
        (PLAIN, PADDED),
        ([f"1.2.840.{n}" for n in range(10)], None),
        ([f"{n % 2}/{name}" for n, name in enumerate(HEX)], None),
        (HEX, [f"part{n % 2}/{name}" for n, name in enumerate(HEX)]),
    ],
    ids=["hex", "zeros", "numbers", "zeros lost", "dots", "with folders", "in folders"],
)
def test_ids_find_their_photos(ids, files):
    assert_photos_are_found(prepared(*labelled(ids, files), "problem.media_root=photos"), ids)


@pytest.mark.parametrize("keys", [["problem.id=id"], ["problem.features.id.type=image"], []])
def test_photos_beside_the_table_are_found_whatever_the_config_says_of_the_id(keys):
    assert_photos_are_found(prepared(*labelled(HEX, folder="."), *keys), HEX)


def test_the_config_that_init_prints_finds_them_too():
    labelled(PADDED, column="name", age=PLAIN[::-1])
    write("my.yaml", tpuexp("init", "t.csv", "problem.media_root=photos").succeeded().out)
    data = prepared("experiment=my.yaml")
    assert_photos_are_found(data, PADDED, "name")
    assert data.features.inputs["age"].name == "number"


def test_recordings_are_found_by_id():
    Path("clips").mkdir()
    for number, name in enumerate(PADDED):
        soundfile.write(f"clips/{name}.wav", np.sin(np.arange(800) * (1 + number % 2)), 8000)
    rows = [{"clip": name, "label": "ab"[number % 2]} for number, name in enumerate(PADDED)]
    data = prepared(*table(save_table("t.csv", rows), "label"), "problem.media_root=clips")
    audio = data.features.inputs["clip"]
    assert (audio.name, data.features.id_columns, data.skipped) == ("audio", ("clip",), 0)
    assert audio.sample_rate == 8000


def test_an_id_beside_a_path_does_not_bring_the_photo_in_twice():
    paths = [name + (".jpg" if n % 3 else ".PNG") for n, name in enumerate(HEX)]
    features = prepared(*labelled(HEX, file=paths), "problem.media_root=photos").features
    assert (list(features.inputs), features.id_columns) == (["file"], ("id",))


def test_what_cannot_be_told_is_refused():
    root = "problem.media_root=photos"
    tpuexp("prepare", *labelled(HEX)).refused("holds ids", "problem.media_root")
    save("other/cat.jpg", photo("red"))
    tpuexp("prepare", *labelled(HEX), "problem.media_root=other").refused("No column names")
    two = labelled(PLAIN, column="photo_id", row_id=PLAIN[::-1])
    tpuexp("prepare", *two, root).refused("row_id", "photo_id", ".type=image")
    save(f"photos/{HEX[1]}.png", photo("red"), "PNG")
    tpuexp("prepare", *labelled(HEX), root).refused(f"{HEX[1]}.jpg", f"{HEX[1]}.png")


@pytest.mark.parametrize("suffix", ["", ".jpg"])
def test_a_missing_photo_is_named_by_its_path(suffix):
    for name in HEX[:-1]:
        save(f"photos/{name}.jpg", photo("red"))
    rows = [{"photo": name + suffix, "label": colour_of(n)} for n, name in enumerate(HEX)]
    arguments = *table(save_table("t.csv", rows), "label"), "problem.media_root=photos"
    ended = tpuexp("prepare", *arguments).succeeded()
    assert f"photos/{HEX[-1]}{suffix}" in ended.out + ended.err
    save(f"photos/{HEX[-1]}.jpg", photo("red"))
    assert prepared(*arguments).skipped == 0


@pytest.mark.slow
def test_predictions_for_new_photos_carry_their_ids():
    ids = [f"{number:04d}" for number in range(30)]
    recipe = "model=linear", "problem.features.id.size=8", "hparams.learning_rate=0.01"
    tpuexp(*labelled(ids), "problem.media_root=photos", *recipe, "out=run").succeeded()
    labelled(new := ["0000", "1e5", "007", "7"][::-1], folder="new", path="new.csv")
    tpuexp("predict", "run", "new.csv", "problem.media_root=new", "-o", "p.csv").succeeded()
    assert rows_of("p.csv") == [{"id": name, "label": colour_of(n)} for n, name in enumerate(new)]
