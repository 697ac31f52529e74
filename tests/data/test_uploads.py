"""What is cut off on its way to a URL never appears there."""

import os

import fsspec
import pytest

from tpuexp.data import shard_files
from tpuexp.data.cache import CacheEntry, cached
from tpuexp.data.holds import holding
from tpuexp.runs.remote.store import Store

from commands import tpuexp, write
from servers import gcs_emulator


@pytest.fixture
def bucket(monkeypatch):
    with gcs_emulator() as (host, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": host})
        yield "gs://b/cache"


@pytest.fixture(params=["file", pytest.param("gs", marks=pytest.mark.extras)])
def cache(request, tmp_path, monkeypatch):
    url = request.getfixturevalue("bucket") if request.param == "gs" else f"file://{tmp_path}/c"
    monkeypatch.setenv("TPUEXP_CACHE", url)
    return url


def names_at(url):
    files, root = fsspec.url_to_fs(url)
    files.invalidate_cache()
    return [name.rpartition("/")[2] for name in files.find(root)]


def cut_off(*arguments):
    yield b"the first records"
    raise KeyboardInterrupt


def test_a_url_is_never_evicted_and_clearing_it_spares_what_is_held(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "local")
    with holding():
        cached("idle", lambda: b"1" * 5000)
    assert "5.2 kB in" in tpuexp("cache", "--budget", "0").succeeded().out
    with holding():
        cached("held", lambda: b"2")
        assert "Kept" in tpuexp("cache", "--clear").succeeded().out
        assert names_at(cache).count("content") == 1 and cached("held", bytes) == b"2"


def test_an_interrupted_prepare_leaves_no_short_shard(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shard_files, "encode_table", cut_off)
        assert tpuexp("prepare").code == 130
    assert not [name for name in names_at(cache) if name.endswith(".tfrecord")]
    tpuexp("prepare").succeeded()
    assert "manifest.json" in names_at(cache)


def test_an_interrupted_writer_spoils_nothing_that_another_has_finished(cache):
    entry, content = CacheEntry("frozen", "key"), os.urandom(6_000_000)  # sent in several requests
    entry.start()
    entry.write("shard", [content])
    entry.commit({"done": True})
    with pytest.raises(KeyboardInterrupt):
        CacheEntry("frozen", "key").write("shard", cut_off())
    assert entry.read() == {"done": True}
    assert (entry.folder / "shard").read_bytes() == content


def test_an_interrupted_upload_to_a_store_with_folders_leaves_nothing(tmp_path, monkeypatch):
    def put_half(self, source, target):
        write(target, "ha")
        raise KeyboardInterrupt

    monkeypatch.setattr(type(fsspec.filesystem("file")), "put_file", put_half)
    with pytest.raises(KeyboardInterrupt):
        Store(f"file://{tmp_path}/run").upload(write("model", "half"), "model")
    assert not names_at(f"file://{tmp_path}/run")
