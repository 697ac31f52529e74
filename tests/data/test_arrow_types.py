import pyarrow as pa
import pytest

from tpuexp.data.arrow_types import parse_type
from tpuexp.registry.tables.column_types import plain_type


@pytest.mark.parametrize(
    "kind",
    [
        *(pa.bool_(), pa.uint8(), pa.int64(), pa.float16(), pa.float64(), pa.string()),
        *(pa.date32(), pa.time64("us"), pa.duration("ms"), pa.decimal128(12, 2)),
        *(pa.timestamp("ns"), pa.timestamp("us", "Asia/Tokyo"), pa.timestamp("s", "+05:30")),
        *(pa.list_(pa.string()), pa.list_(pa.float32(), 3), pa.list_(pa.list_(pa.int8(), 2))),
        pa.dictionary(pa.int32(), pa.int64()),
        pa.list_(pa.dictionary(pa.int32(), pa.string(), ordered=True)),
    ],
    ids=str,
)
def test_a_recorded_type_is_read_back(kind):
    assert parse_type(str(plain_type(kind))) == kind


def test_the_layout_of_a_library_is_not_recorded():
    polars = pa.large_list(pa.field("element", pa.dictionary(pa.uint32(), pa.string_view())))
    assert parse_type(str(plain_type(polars))) == pa.list_(pa.dictionary(pa.int32(), pa.string()))
