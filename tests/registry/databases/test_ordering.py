from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuexp.registry.databases import ordering

SCHEMA = pa.schema({"n": pa.int64(), "word": pa.string(), "items": pa.list_(pa.float64())})
rows = st.tuples(
    st.integers(0, 5),
    st.sampled_from([None, "", "a", "b"]),
    st.sampled_from([None, (), (0.5,), (0.5, 1.0)]),
)


def ordered(rows, folder, *, batch, chunk_bytes, serial=None):
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=SCHEMA)
    batches = (table.slice(start, batch) for start in range(0, len(table), batch))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordering, "CHUNK_BYTES", chunk_bytes)
        return list(ordering.in_canonical_order(batches, folder, serial))


def as_rows(tables):
    found = pa.concat_tables(tables).to_pylist()
    return [(r["n"], r["word"], None if r["items"] is None else tuple(r["items"])) for r in found]


@settings(max_examples=20)
@given(st.data(), st.lists(rows, min_size=1, max_size=40), st.sampled_from([None, range(6)]))
def test_the_order_depends_on_neither_arrival_nor_batches_nor_memory(tmp_path, data, rows, serial):
    shuffled = data.draw(st.permutations(rows))
    in_memory = as_rows(ordered(rows, tmp_path, batch=100, chunk_bytes=10**6, serial=serial))
    on_disk = as_rows(ordered(shuffled, tmp_path, batch=3, chunk_bytes=100, serial=serial))
    assert in_memory == on_disk
    assert Counter(on_disk) == Counter(rows)
    assert not list(tmp_path.iterdir())


def test_many_copies_of_two_rows_are_mixed_and_never_held_at_once(tmp_path):
    rows = [(0, "a", ())] * 2000 + [(1, "b", ())] * 2000
    tables = ordered(rows, tmp_path, batch=100, chunk_bytes=4000)
    assert max(map(len, tables)) < 400
    values = np.array([row[0] for row in as_rows(tables)])
    assert values.sum() == 2000
    assert 0.45 < np.abs(np.diff(values)).mean() < 0.55
