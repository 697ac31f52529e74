import functools
import http.server
import shutil
import socket
import threading
from pathlib import Path

import pytest

from tpuexp.registry.problems import flowers

from commands import QUICK, composed, prepared, result_of, rows_of, tpuexp
from samples import TEST_IDS, petal_class, petals, snapshot

SMALL = ("problem=flowers", "problem.image_size=16")


@pytest.fixture
def server(photos, tmp_path, monkeypatch):
    """Serves flower_photos.tgz on loopback, on a machine that is not Kaggle's."""
    monkeypatch.setattr(flowers, "KAGGLE_INPUT", tmp_path / "input")
    Path(shutil.make_archive("flower_photos", "gztar", base_dir="photos")).rename(
        "flower_photos.tgz"
    )

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            self.server.requests += 1

        def copyfile(self, source, output):
            output.write(source.read(self.server.bytes_sent))

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        running.requests, running.bytes_sent = 0, -1
        running.url = f"http://127.0.0.1:{running.server_port}/flower_photos.tgz"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def test_petals_give_a_submission_whose_ids_stay_text():
    petals("petals")
    ended = tpuexp("problem=flowers", "problem.path=petals", "model=linear", "out=run").succeeded()
    assert "Petals to the Metal" in ended.out and "32×32" in ended.out
    assert result_of("run")["metric"] == "macro_f1"
    assert result_of("run")["examples"] == {"train": 36, "validation": 12, "test": 7}
    tpuexp("predict", "run", "-o", "submission.csv").succeeded()
    expected = [f"{name},{petal_class(position)}" for position, name in enumerate(TEST_IDS)]
    assert Path("submission.csv").read_text().splitlines() == ["id,label", *expected]
    tpuexp("predict", "run", "petals/tfrecords-jpeg-32x32/test", "-o", "again.csv").succeeded()
    assert rows_of("again.csv") == rows_of("submission.csv")


def test_petals_with_the_keys_img_and_label_give_the_same_shards():
    usual, other = petals("usual"), petals("other", keys=("img", "label"))
    first, second = (prepared(*SMALL, f"problem.path={path}") for path in (usual, other))
    assert first.digest == second.digest


def test_the_104_names_are_built_in():
    label = prepared("problem=flowers", f"problem.path={petals('petals')}").features.outputs[
        "label"
    ]
    assert (len(label.names), label.names[0], label.names[103]) == (
        104,
        "pink primrose",
        "wild rose",
    )


@pytest.mark.parametrize(
    ("arguments", "folder", "size"),
    [
        ("problem.path=petals", 224, 224),
        ("problem.path=petals problem.image_size=128", 192, 128),
        ("problem.path=petals problem.image_size=300", 331, 300),
        ("problem.path=petals problem.image_size=600", 512, 600),
        ("problem.path=petals/tfrecords-jpeg-512x512", 512, 512),
    ],
)
def test_the_size_folder_follows_the_image_size(arguments, folder, size):
    for side in (192, 224, 331, 512):
        for split in ("train", "val"):
            Path(f"petals/tfrecords-jpeg-{side}x{side}/{split}").mkdir(parents=True)
            Path(f"petals/tfrecords-jpeg-{side}x{side}/{split}/00.tfrec").touch()
    source = composed("problem=flowers", *arguments.split()).experiment.problem.open()
    assert source.description.endswith(f"{folder}x{folder}")
    assert source.features.inputs["image"].size == size


def test_records_with_other_keys_or_cut_short_are_named():
    petals("other", keys=("pixels", "class"))
    tpuexp(*SMALL, "problem.path=other").refused("has no image", "pixels")
    file = next(petals("cut").rglob("val/00*"))
    file.write_bytes(file.read_bytes()[:-20])
    tpuexp(*SMALL, "problem.path=cut").refused(file.name, "cut short")


@pytest.mark.parametrize("mount", ["tpu-getting-started", "competitions/tpu-getting-started"])
def test_with_no_path_kaggles_mount_comes_first(server, mount):
    petals(f"input/{mount}")
    ended = tpuexp("check", *SMALL, f"problem.url={server.url}").succeeded()
    assert f"input/{mount}" in ended.out and server.requests == 0


@pytest.mark.slow
def test_with_no_path_the_photos_are_downloaded_once(server, own_cache):
    first = tpuexp(*SMALL, *QUICK, f"problem.url={server.url}", "out=run").succeeded()
    assert "Downloading flower_photos.tgz" in first.out and f"from {server.url}" in first.out
    assert result_of("run")["examples"]["train"] == 24

    def cached():  # without the marks of when each entry was last used
        return {path: s for path, s in snapshot(own_cache).items() if ".users" not in path.parts}

    before = cached()
    tpuexp("check", *SMALL, f"problem.url={server.url}").succeeded()
    assert server.requests == 1 and cached() == before


def test_a_download_that_breaks_off_is_not_kept(server, own_cache):
    server.bytes_sent = 1000
    tpuexp("check", *SMALL, f"problem.url={server.url}").refused(
        "Cannot download", "1000 bytes read"
    )
    server.bytes_sent = -1
    tpuexp("check", *SMALL, f"problem.url={server.url}").succeeded()


def test_a_network_that_never_answers_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr("tpuexp.data.downloads.STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/photos.tgz"
        tpuexp("check", *SMALL, f"problem.url={url}").refused("no answer", "problem.path=")


def test_the_official_address_must_give_the_official_file(server, own_cache, monkeypatch):
    monkeypatch.setattr(flowers, "_PHOTOS_URL", server.url)
    tpuexp("check", *SMALL, f"problem.url={server.url}").refused("checksum")


@pytest.mark.slow
def test_with_no_network_it_names_the_override_and_a_command_that_works(server, photos):
    tpuexp("problem=flowers", "-m").refused("problem.path=", "tpuexp problem=digits -m")
    ended = tpuexp("problem=flowers", f"problem.path={photos}", "model=efficientnet", "-m")
    ended.refused("model.weights=FILE", "model.weights=none", "tpuexp problem=digits -m")
    assert "Examples" not in ended.out  # before any time goes into preparing
    assert not Path("outputs").exists()
