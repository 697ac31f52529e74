import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from commands import QUICK, in_a_process, prepared, result_of, tpuexp, wait_until
from samples import free_port, ids_of, images, photo, save, snapshot


def test_shards_are_written_once(photos, own_cache):
    first = prepared(*images(photos))
    written = snapshot(own_cache)
    assert prepared(*images(photos), "seed=5", "problem.metric=loss") == first
    assert snapshot(own_cache) == written


def test_a_changed_photo_size_or_split_misses_the_cache(photos):
    digests = [prepared(*images(photos)).digest, prepared(*images(photos, 20)).digest]
    digests.append(prepared(*images(photos), "problem.split_seed=1").digest)
    save(photos / "red/0.jpg", photo("red", seed=77))
    digests.append(prepared(*images(photos)).digest)
    assert len(set(digests)) == 4


def test_a_copy_of_the_data_has_the_same_digest(photos):
    shutil.copytree(photos, "copy", copy_function=shutil.copyfile)
    assert prepared(*images("copy")).digest == prepared(*images(photos)).digest


def test_splits_are_stratified_and_disjoint(photos):
    data = prepared(*images(photos), "problem.test_fraction=0.1")
    ids = {name: ids_of(split) for name, split in data.splits.items()}
    assert sorted(name.split("/")[0] for name in ids["test"]) == ["blue", "green", "red"]
    assert len({*ids["train"], *ids["validation"], *ids["test"]}) == 30
    assert data.features.outputs["label"].counts == [7, 7, 7]


@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted", "manifest"])
def test_a_damaged_cache_is_rebuilt(photos, own_cache, notices, damage):
    shard = Path(prepared(*images(photos)).splits["train"].files[0])
    content = shard.read_bytes()
    if damage == "deleted":
        shard.unlink()
    elif damage == "manifest":
        shard.with_name("manifest.json").write_text("{")
    else:
        shard.write_bytes(content[:-9] + (b"" if damage == "cut" else b"123456789"))
    prepared(*images(photos))
    assert shard.read_bytes() == content
    assert any("is damaged" in notice for notice in notices)


def test_a_cache_that_cannot_be_written_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TPUEXP_CACHE", "file/cache")
    tpuexp(*QUICK).refused("TPUEXP_CACHE")


def test_nothing_is_written_beside_read_only_data(photos):
    for path in (photos, *photos.rglob("*")):
        path.chmod(0o555)
    before = snapshot(photos), sorted(Path().iterdir())
    tpuexp(*images(photos), *QUICK, "out=run").succeeded()
    tpuexp("predict", "run", photos, "-o", "run/predictions.csv").succeeded()
    assert (snapshot(photos), [p for p in sorted(Path().iterdir()) if p.name != "run"]) == before


def test_data_and_cache_may_be_urls(photos, tmp_path, monkeypatch, backbone):
    """file:// takes the path that gs:// does: fsspec writes, and TensorFlow reads by URL."""
    arguments = ("model=efficientnet", f"model.weights={backbone}", "hparams.epochs=2")
    tpuexp(*images(photos), *arguments, "out=local").succeeded()
    monkeypatch.setenv("TPUEXP_CACHE", f"file://{tmp_path}/remote")
    tpuexp(*images(f"file://{photos}"), *arguments, "out=by_url").succeeded()
    assert prepared(*images(f"file://{photos}")).splits["train"].files[0].startswith("file://")
    assert result_of("by_url")["metrics"] == result_of("local")["metrics"]


@pytest.mark.extras
def test_photos_are_read_from_and_shards_written_to_a_gcs_emulator(photos):
    import requests

    port = free_port()
    host = f"http://127.0.0.1:{port}"
    serve = ["start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=b"]
    server = subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", *serve])
    # Anonymous, so that gcsfs never asks a metadata server for credentials.
    environment = os.environ | {
        "STORAGE_EMULATOR_HOST": host,
        "FSSPEC_GS": '{"token": "anon"}',
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        "TPUEXP_CACHE": "gs://b/cache",
    }
    script = (
        "import sys; from commands import prepared; data = prepared(*sys.argv[1:]);"
        "print(data.digest, data.splits['train'].files[0])"
    )

    def is_up():
        try:
            return requests.get(host, timeout=1).ok
        except requests.ConnectionError:
            return False

    try:
        wait_until(is_up, server)
        for file in photos.rglob("*.jpg"):
            query = {"uploadType": "media", "name": f"photos/{file.relative_to(photos)}"}
            upload = f"{host}/upload/storage/v1/b/b/o"
            headers = {"Content-Type": "image/jpeg"}
            requests.post(
                upload, file.read_bytes(), params=query, headers=headers
            ).raise_for_status()
        environment["PYTHONPATH"] = str(Path(__file__).parents[1] / "support")
        command = [sys.executable, "-c", script]
        ended = in_a_process(*images("gs://b/photos"), command=command, env=environment)
    finally:
        server.kill()
        server.wait()
    digest, shard = ended.succeeded().out.split()
    assert digest == prepared(*images(photos)).digest
    assert shard.startswith("gs://b/cache/")
