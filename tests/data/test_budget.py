import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from tpuexp import cached, cached_query, download, open_location
from tpuexp.data import budget, inventory
from tpuexp.data.budget import in_use
from tpuexp.data.cache import digest_of

from commands import QUICK, rows_of, tpuexp, write
from made_tables import mixed_rows, save_table, table
from samples import snapshot

pytestmark = pytest.mark.usefixtures("own_cache")

HOLDER = """
import sys, tpuexp
tpuexp.cached("theirs", lambda: bytes(100_000))
print(flush=True)
sys.stdin.read()
"""


def use(*names):
    """Be a job for each name, which needs an entry of 100 kB."""
    for name in names:
        with in_use():
            cached(name, lambda: bytes(100_000))
        time.sleep(0.02)  # file times are coarse


def kept(*names):
    keys = {entry.key for entry in inventory.list_entries("notes")}
    return [name for name in names if digest_of(name) in keys]


def set_budget(kilobytes):
    return tpuexp("cache", "--budget", kilobytes / 1e6).succeeded().out


def test_what_was_used_longest_ago_goes_first(notices):
    assert "The budget is 50.0 GB" in tpuexp("cache").succeeded().out
    assert "The budget is 350.0 kB" in set_budget(350)
    use("a", "b", "c", "a", "d")
    assert kept(*"abcd") == ["a", "c", "d"]
    assert "Removed 100.2 kB" in notices[-1] and "budget of 350.0 kB" in notices[-1]
    assert "Removed" in set_budget(150) and kept(*"abcd") == ["d"]
    assert "unlimited" in tpuexp("cache", "--budget", "inf").succeeded().out
    use("a", "b")
    assert kept(*"abcd") == ["a", "b", "d"]


def test_a_job_keeps_what_it_needs_even_over_the_budget(notices):
    set_budget(150)
    with in_use():
        use("a", "b", "c")
    assert kept(*"abc") == ["a", "b", "c"]
    assert sum("over its budget" in notice for notice in notices) == 1
    use("c")
    assert kept(*"abc") == ["c"]


def test_another_process_holds_its_entries_until_it_is_killed(own_cache):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", HOLDER], **pipes) as process:
        process.stdout.readline()
        use("a")
        assert "in use" in tpuexp("cache").out
        assert "over its budget" in set_budget(1) and kept("theirs", "a") == ["theirs"]
        use("b")
        assert "Kept 100.2 kB" in tpuexp("cache", "--clear").succeeded().out
        assert kept("theirs", "b") == ["theirs"]
        process.kill()
    use("c")
    assert kept("theirs", "c") == ["c"]
    left = {file.name for file in (own_cache / ".users").rglob("*")}
    assert left == {"total", "turn", "used", digest_of("c")}


def test_a_job_of_the_first_release_holds_everything(own_cache):
    use("a")
    with FileLock(own_cache / ".users/0123456789abcdef.lock"):
        set_budget(1)
        assert kept("a")
    set_budget(1)
    assert not kept("a")


def test_a_cache_within_its_budget_is_measured_once_a_day(monkeypatch):
    measured, trim = [], budget.trim
    monkeypatch.setattr(budget, "trim", lambda size: measured.append(size) or trim(size))
    use("a", "b", "c")
    assert len(measured) == 1
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    use("a", "b")
    assert len(measured) == 2


def test_only_clearing_removes_what_cannot_be_made_again(photos, own_cache, monkeypatch):
    monkeypatch.setattr("tpuexp.data.downloads._retrieve", lambda url, to, *_: to.write_text(url))
    with in_use():
        rows, _ = cached_query("q", lambda file: {"bytes": file.write_text("rows")})
        left_over, _ = cached_query("q", lambda file: {"bytes": file.write_text("1")}, fresh=True)
        unpacked = open_location(shutil.make_archive("photos", "zip", photos))
        downloaded = download("http://127.0.0.1/file")
    tpuexp("--experiment-json", '{"seed": 7}', "--cfg", "job").succeeded()
    (experiment,) = own_cache.glob("experiments/*.yaml")
    files = [rows, experiment, left_over, unpacked, downloaded]
    assert "experiments" in set_budget(0)
    assert [file for file in files if file.exists()] == [rows, experiment]
    tpuexp("cache", "--clear").succeeded()
    assert not list(own_cache.glob("[!.]*/*"))


def test_shards_outlast_the_eviction_of_the_archive_that_they_came_from(photos):
    archive = shutil.make_archive("photos", "zip", photos)
    command = "prepare", "problem=images", f"problem.path={archive}", "model=linear"
    for _ in range(2):
        assert "Unpacking" in tpuexp(*command, "problem.image_size=8").succeeded().out
        tpuexp("cache", "unpacked", "--clear").succeeded()
    assert len(list(inventory.list_entries("shards"))) == 1


def test_a_table_that_stays_open_in_python_unpacks_its_photos_again(photos):
    files = sorted(photos.glob("*/*"))
    rows = [{"photo": file.relative_to(photos), "kind": file.parent.name} for file in files]
    archive = shutil.make_archive("photos", "zip", photos)
    command = *table(save_table("t.csv", rows), "kind"), f"problem.media_root={archive}"
    for _ in range(2):
        out = tpuexp("prepare", *command, "model=linear").succeeded().out
        assert "Unpacking" in out and "Skipped" not in out
        tpuexp("cache", "--clear").succeeded()


def test_files_of_others_in_a_shared_folder_are_never_removed(own_cache):
    lookalike = "507f1f77bcf86cd799439011"
    names = f"downloads/{lookalike}/a.jpg", f"unpacked/{lookalike}/files/a", "shards-v1/mine/a"
    for name in (*names, f"experiments/{lookalike}.yaml", "experiments/mine.yaml", "notes.txt"):
        write(own_cache / name, "{}")
    outside = write("outside/a", "text")
    (own_cache / "shards-v1" / lookalike).symlink_to(outside.parent.absolute())
    before = snapshot(own_cache)
    set_budget(0)
    tpuexp("cache", "--clear").succeeded()
    assert before.items() <= snapshot(own_cache).items() and outside.exists()
    assert (own_cache / "shards-v1" / lookalike).is_symlink()


def test_a_bad_budget_is_refused_and_a_damaged_one_evicts_nothing(own_cache, notices):
    for value in ("-1", "nan", "lots"):
        tpuexp("cache", f"--budget={value}").refused("--budget")
    tpuexp("cache", "frozen", "--budget", "1").refused("whole cache")
    write(own_cache / "tpuexp-budget.json", "{")
    use("a", "b")
    assert kept("a", "b") == ["a", "b"] and "Cannot read the cache's budget" in notices[-1]
    tpuexp("cache").refused("--budget")


@pytest.mark.slow
def test_a_run_works_after_its_shards_are_evicted_or_says_why_not():
    data = save_table("t.csv", mixed_rows(60))
    command = *table(data, "liked"), *QUICK, "out=run"
    tpuexp(*command).succeeded()
    scores = tpuexp("evaluate", "run", "--json").succeeded().out
    assert "Nothing in" in set_budget(0)
    assert tpuexp("evaluate", "run", "--json").succeeded().out == scores
    set_budget(0)
    assert "has ended already" in tpuexp(*command).succeeded().out
    set_budget(0)
    Path(data).rename("moved.csv")
    tpuexp("evaluate", "run").refused("the cache has no copy")
    tpuexp("predict", "run", "moved.csv", "-o", "p.csv").succeeded()
    assert len(rows_of("p.csv")) == 60
