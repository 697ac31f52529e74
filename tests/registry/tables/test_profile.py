import numpy as np
import pytest
from table_files import as_parquet, opened, read, refusal, saved

from tpuexp.registry.tables import blocks
from tpuexp.registry.tables.blocks import BLOCK_ROWS
from tpuexp.registry.tables.schema.file_profile import SAMPLE_ROWS

MANY = 80_000


def test_a_long_table_is_sampled_evenly_and_its_rare_cells_are_still_known():
    lines = [f"{n},{n},common" for n in range(MANY)]
    lines[70_000] = "70000,oops,rare"
    profile = read("\n".join(["n,amount,kind", *lines])).profile
    drawn = np.array(profile.sample.text("n").to_pylist(), int)
    assert (profile.rows, len(drawn)) == (MANY, SAMPLE_ROWS)
    assert drawn.tolist() == profile.sample_indices.tolist() == sorted(drawn)
    assert drawn.mean() == pytest.approx(MANY / 2, rel=0.01)
    assert profile.sample_weights.sum() == pytest.approx(MANY)
    assert [column.distinct for column in profile.stats.values()] == [
        None,
        None,
        ["common", "rare"],
    ]
    assert profile.stats["amount"].non_numbers == {"oops": "line 70002 of data.csv"}


def test_blocks_do_not_depend_on_the_format():
    text, parquet = "\n".join(map(str, ["n", *range(MANY)])), as_parquet({"n": range(MANY)})
    first, second = ([(b.start, b.text("n")) for b in read(c).blocks()] for c in (text, parquet))
    assert first == second
    assert [start for start, _ in first] == [0, BLOCK_ROWS, 2 * BLOCK_ROWS]


def test_typed_blocks_are_cut_by_the_size_of_their_text(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    numbers = [n**3 + 0.5 for n in range(300)]
    files = "\n".join(map(str, ["n", *numbers])), as_parquet({"n": numbers})
    text, parquet = ([block.start for block in read(file).blocks()] for file in files)
    assert text == parquet
    assert len(text) > 3


def test_a_block_that_does_not_show_the_date_order_takes_the_table_s():
    days = ["01/02/2024"] * BLOCK_ROWS + ["13/02/2024"]
    seconds = read("\n".join(["day", *days])).dates("day")
    assert seconds[-1] - seconds[0] == 12 * 86400


def test_the_fingerprint_follows_the_content_and_the_keys():
    path = saved("a,b\n1,2\n")
    first = opened(path).profile.fingerprint
    assert opened(path).profile.fingerprint == first
    assert opened(path, decimal="comma").profile.fingerprint != first
    path.write_text("a,b\n1,23\n")
    assert opened(path).profile.fingerprint != first
    assert opened(path).columns()["b"] == ["23"]


def test_a_file_that_changes_after_profiling_is_refused():
    path = saved("a,b\n1,2\n")
    table = opened(path)
    path.write_text("a,b\n1,2\n3,4\n")
    assert "changed while it was read" in refusal(table.columns)


def test_a_file_with_other_columns_is_named():
    saved("a,b\n1,2\n", "1.csv", "parts")
    saved("a,c\n1,2\n", "2.csv", "parts")
    message = refusal(opened, "parts")
    assert "2.csv does not have the columns of 1.csv.\nIt lacks b.\nIt also has c." in message


def test_empty_parts_are_skipped_with_a_few_notices():
    for number in range(12):
        saved("a,b\n" * (number % 2), f"{number}.csv", "parts")
    saved("a,b\n1,2\n", "full.csv", "parts")
    table = opened("parts")
    assert table.columns() == {"a": ["1"], "b": ["2"]}
    assert table.profile.notices[-1] == "And 4 more such notices."
