"""Reads and writes TFRecord files of `tf.train.Example` without loading TensorFlow."""

from __future__ import annotations

import gzip
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tpuexp.catalog.feature import Stored
from tpuexp.core.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

Record = dict[str, list[Any]]
"""An example's values by key. Each list holds bytes, floats or integers, as the writer chose."""

_LISTS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
_CRC_MASK = 0xA282EAD8
_GZIP = b"\x1f\x8b"


def read_tfrecord(path: Path) -> Iterator[Record]:
    """Yield each example of a plain or gzipped TFRecord file, as a list of values for each key.

    Raises:
        UserError: The file cannot be read, is damaged or is not a TFRecord file.
    """
    number = 1
    try:
        with _open(path) as file:
            while header := file.read(12):
                length = _checked(header[:8], header[8:])
                record = file.read(struct.unpack("<Q", length)[0])
                yield _parse_example(_checked(record, file.read(4)))
                number += 1
    except (ValueError, DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path} is cut short, damaged or not a TFRecord file (at record {number}).",
            "Download or copy it again.",
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def framed_records(path: Path) -> Iterator[bytes]:
    """Yield each record of one of our own shards, unparsed and with its header and checksum."""
    with path.open("rb") as file:
        while header := file.read(12):
            yield header + file.read(struct.unpack("<Q", header[:8])[0] + 4)


def parse_record(framed: bytes) -> Record:
    return _parse_example(framed[12:-4])


def _parse_example(serialized: bytes) -> Record:
    return {
        entry.key: [value for name in _LISTS.values() for value in getattr(entry.value, name).value]
        for entry in _example_class().FromString(serialized).features.feature
    }


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:  # twice, since not every remote file can seek
        start = file.read(12)
    # A plain file starts with a length, which may happen to look like gzip's magic number.
    is_gzip = start.startswith(_GZIP) and start[8:] != _checksum(start[:8])
    with path.open("rb") as file:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


def encode_record(values: Mapping[str, Stored]) -> bytes:
    """Return one example as a TFRecord file holds it."""
    example = _example_class()()
    for key, value in values.items():
        feature = example.features.feature.add(key=key).value
        getattr(feature, _LISTS[type(value)]).value.append(value)
    record: bytes = example.SerializeToString()
    return b"".join((_frame_start(len(record)), record, _checksum(record)))


def encode_records(columns: Mapping[str, pa.Array]) -> bytes:
    """Encode every row of the columns, as `encode_record` would. A null is left out.

    The bytes around a value depend only on its length, so they are made once for each length.
    """
    import numpy as np
    import pyarrow as pa

    fields = []
    for key, column in columns.items():
        list_number, payload = _payload(column)
        fields += [_map_lengths(payload, partial(_entry_start, key.encode(), list_number)), payload]
    entries = _concatenate(*fields)
    records = _concatenate(_map_lengths(entries, partial(_field_start, 1)), entries)
    crc = np.fromiter(map(google_crc32c.value, records.to_pylist()), np.uint32, len(records))
    masked = (((crc >> 15) | (crc << 17)) + np.uint32(_CRC_MASK)).astype("<u4")
    checksums = pa.array(masked.view("V4"), pa.binary(4)).cast(pa.binary())
    framed = _concatenate(_map_lengths(records, _frame_start), records, checksums)
    size = np.frombuffer(framed.buffers()[1], np.int32)[len(framed)]
    return bytes(framed.buffers()[2][:size])


def _payload(column: pa.Array) -> tuple[int, pa.Array]:
    """Return the field number of the list that holds such values, and each value in wire format."""
    import pyarrow as pa

    if pa.types.is_binary(column.type):
        return 1, column
    if pa.types.is_floating(column.type):
        return 2, column.view(pa.binary(4)).cast(pa.binary())
    return 3, _map_distinct(column, lambda value: _varint(value % 2**64))


def _map_distinct(column: pa.Array, function: Callable[[int], bytes]) -> pa.Array:
    import pyarrow as pa

    coded = column.dictionary_encode()
    return pa.array(map(function, coded.dictionary.to_pylist()), pa.binary()).take(coded.indices)


def _map_lengths(column: pa.Array, function: Callable[[int], bytes]) -> pa.Array:
    import pyarrow.compute as pc

    return _map_distinct(pc.binary_length(column), function)


def _concatenate(*columns: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*columns, b"", null_handling="replace")


def _entry_start(key: bytes, list_number: int, length: int) -> bytes:
    """Return what precedes a value in a map entry: its key, and the nested messages' lengths."""
    start = _field_start(1, length)
    for number in (list_number, 2):
        start = _field_start(number, len(start) + length) + start
    start = _field_start(1, len(key)) + key + start
    return _field_start(1, len(start) + length) + start


def _field_start(number: int, length: int) -> bytes:
    return bytes([number << 3 | 2]) + _varint(length)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _frame_start(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _checked(data: bytes, checksum: bytes) -> bytes:
    if checksum != _checksum(data):
        raise ValueError("checksum mismatch")
    return data


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + _CRC_MASK) & 0xFFFFFFFF)


@cache
def _example_class() -> Any:
    """Define `tf.train.Example` by its wire format, where a map is a list of key-value pairs."""
    field = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, int | str, bool]]] = {
        "BytesList": [("value", field.TYPE_BYTES, True)],
        "FloatList": [("value", field.TYPE_FLOAT, True)],
        "Int64List": [("value", field.TYPE_INT64, True)],
        "Feature": [
            ("bytes_list", "BytesList", False),
            ("float_list", "FloatList", False),
            ("int64_list", "Int64List", False),
        ],
        "Entry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind, repeated) in enumerate(fields, start=1):
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label)
            if isinstance(kind, str):
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.ValueType(kind)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
