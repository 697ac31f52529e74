import os
import shutil
from pathlib import Path

import pytest

from tpuexp.data.shards import shards_entry

from commands import QUICK, in_a_process, prepared, result_of, tpuexp
from made_tables import mixed_rows, save_table, table
from samples import ids_of, images, photo, save, snapshot
from servers import gcs_emulator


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


@pytest.mark.slow
def test_data_and_cache_may_be_urls(photos, tmp_path, monkeypatch, backbone):
    """file:// takes the path that gs:// does: fsspec writes, and TensorFlow reads by URL."""
    arguments = ("model=efficientnet", f"model.weights={backbone}", "hparams.epochs=2")
    tpuexp(*images(photos), *arguments, "out=local").succeeded()
    monkeypatch.setenv("TPUEXP_CACHE", f"file://{tmp_path}/remote")
    tpuexp(*images(f"file://{photos}"), *arguments, "out=by_url").succeeded()
    assert prepared(*images(f"file://{photos}")).splits["train"].files[0].startswith("file://")
    assert result_of("by_url")["metrics"] == result_of("local")["metrics"]


def test_preparing_resumes_file_by_file_and_gives_the_same_shards(own_cache, notices, monkeypatch):
    for number in range(3):
        save_table(f"parts/part-{number}.csv", mixed_rows(50, number))
    arguments = table("parts/*.csv", "liked")
    whole = prepared(*arguments)
    monkeypatch.setenv("TPUEXP_CACHE", str(own_cache / "second"))
    obstacle = shards_entry(whole.key).folder / "train-00002-00000.tfrecord"
    obstacle.mkdir(parents=True)
    with pytest.raises(OSError):
        prepared(*arguments)
    obstacle.rmdir()
    first = obstacle.with_name("train-00000-00000.tfrecord")
    written = first.stat().st_mtime_ns
    assert prepared(*arguments).digest == whole.digest
    assert first.stat().st_mtime_ns == written
    assert any(text.startswith("Resumed: ") for text in notices)


@pytest.mark.extras
def test_data_is_read_from_and_shards_are_written_to_a_gcs_emulator(photos):
    import requests

    parts = [save_table(f"parts/{number}.csv", mixed_rows(50, number)) for number in range(2)]
    problems = [
        (images(photos), images("gs://b/photos")),
        (table("parts/*.csv", "liked"), table("gs://b/parts/*.csv", "liked")),
    ]

    with gcs_emulator() as (host, variables):
        environment = os.environ | variables | {"TPUEXP_CACHE": "gs://b/cache"}
        for file in (*Path("photos").rglob("*.jpg"), *parts):
            query = {"uploadType": "media", "name": str(file)}
            headers = {"Content-Type": "application/octet-stream"}
            upload = f"{host}/upload/storage/v1/b/b/o"
            requests.post(
                upload, file.read_bytes(), params=query, headers=headers
            ).raise_for_status()
        for local, remote in problems:
            printed = in_a_process("prepare", *remote, env=environment).succeeded().out
            shard = Path(prepared(*local).splits["train"].files[0])
            name = f"{printed.split('gs://b/')[-1].strip()}/{shard.name}".replace("/", "%2F")
            uploaded = requests.get(f"{host}/download/storage/v1/b/b/o/{name}?alt=media")
            assert uploaded.content == shard.read_bytes()
