from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tpuexp import UserError, read_tfrecord
from tpuexp.data.records import encode_record

stored = st.binary() | st.integers(-(2**63), 2**63 - 1) | st.floats(width=32, allow_nan=False)
examples = st.lists(st.dictionaries(st.text(st.characters(codec="utf-8")), stored), max_size=4)


@given(examples)
def test_tensorflow_reads_what_we_write_and_we_what_it_writes(examples):
    Path("ours").write_bytes(b"".join(map(encode_record, examples)))
    parsed = [tf.train.Example.FromString(r.numpy()) for r in tf.data.TFRecordDataset("ours")]
    with tf.io.TFRecordWriter("theirs") as writer:
        for example in parsed:
            writer.write(example.SerializeToString())
    expected = [{key: [value] for key, value in example.items()} for example in examples]
    assert list(read_tfrecord(Path("theirs"))) == expected


@given(st.integers(1, 40), st.booleans())
def test_a_cut_or_changed_file_is_named(position, is_cut):
    content = bytearray(encode_record({"image": b"x" * 30}))
    content[position] ^= 0xFF
    Path("file").write_bytes(encode_record({"image": b"x" * 30})[:position] if is_cut else content)
    with pytest.raises(UserError, match="file is cut short, damaged"):
        list(read_tfrecord(Path("file")))
