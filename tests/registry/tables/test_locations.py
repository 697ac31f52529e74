import functools
import gzip
import http.server
import os
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
from table_files import as_parquet, opened, refusal, saved

from samples import snapshot

ALL = {"n": ["1", "2", "10"], "kind": ["a", "a", "a"]}


@pytest.fixture
def parts():
    folder = Path("données [2024]")
    saved("n,kind\n1,a\n", "part-1.csv", folder)
    saved(gzip.compress(b"n,kind\n2,a\n"), "part-2.csv.gz", folder)
    saved(as_parquet({"n": [10], "kind": ["a"]}), "part-10.parquet", folder)
    for other in ("README.md", "_SUCCESS", ".DS_Store", "~$part-1.xlsx", "__MACOSX/part-1.csv"):
        saved("not,the,table\n1,2,3\n", other, folder)
    return folder


@pytest.mark.parametrize("pattern", ["", "/*", "/part-*", "/**", "/**/part-[0-9]*"])
def test_a_folder_or_glob_gives_its_tables_in_natural_order(parts, pattern):
    before = snapshot(parts)
    assert opened(f"{parts}{pattern}").columns() == ALL
    assert snapshot(parts) == before


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_what_its_folder_does(parts, kind):
    assert opened(shutil.make_archive("all", kind, base_dir=parts)).columns() == ALL


def test_a_name_with_brackets_is_no_glob():
    assert opened(saved("a,b\n1,2\n", "train [1].csv")).profile.rows == 1


@pytest.mark.parametrize("pattern", ["", "/part-*"])
def test_an_fsspec_url(parts, tmp_path, pattern):
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    for file in parts.glob("part-*"):
        memory.pipe(f"{url}/{file.name}", file.read_bytes())
    assert opened(url + pattern).columns() == ALL
    memory.rm(url, recursive=True)


@pytest.mark.extras
def test_a_web_server_that_cannot_send_ranges(parts):
    pytest.importorskip("aiohttp")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=parts.absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert opened(f"{url}/part-10.parquet").columns()["n"] == ["10"]
            signed = opened(f"{url}/part-2.csv.gz?signature=secret")
            assert signed.blocks()[0].locate(0) == "line 2 of part-2.csv.gz"
            assert "none.csv" in refusal(opened, f"{url}/none.csv")
        finally:
            server.shutdown()


def test_training_and_test_files_are_not_read_as_one_table():
    for name in ("train.csv", "test.csv"):
        saved("a,b\n1,2\n", name, "data")
    assert "problem.test_path=" in refusal(opened, "data")


def test_what_is_not_there_is_named(parts):
    Path("empty").mkdir()
    os.mkfifo("pipe")
    assert "Did you mean" in refusal(opened, saved("a\n1\n").with_suffix(".cvs"))
    assert "No file matches" in refusal(opened, f"{parts}/*.tsv")
    assert "There are no files in empty" in refusal(opened, "empty")
    assert "not a plain file" in refusal(opened, "pipe")
