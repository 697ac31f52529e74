"""TFRecord files of `tf.train.Example`, read and written without loading TensorFlow."""

import gzip
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, cast

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tpuexp.catalog.feature import Stored
from tpuexp.core.errors import UserError

_LISTS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
_CRC_MASK = 0xA282EAD8
_GZIP = b"\x1f\x8b"


def read_tfrecord(path: Path) -> Iterator[dict[str, list[Any]]]:
    """Each example of a plain or gzipped TFRecord file, as a list of values for each key."""
    number = 1
    try:
        with _opened(path) as file:
            while header := file.read(12):
                length = _checked(header[:8], header[8:])
                record = file.read(struct.unpack("<Q", length)[0])
                yield _as_lists(_example_class().FromString(_checked(record, file.read(4))))
                number += 1
    except (ValueError, DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path} is cut short, damaged or not a TFRecord file (at record {number}).",
            "Download or copy it again.",
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def framed_records(path: Path) -> Iterator[bytes]:
    """Each record of one of our own shards, as it lies in the file."""
    with path.open("rb") as file:
        while header := file.read(12):
            yield header + file.read(struct.unpack("<Q", header[:8])[0] + 4)


def parse_record(framed: bytes) -> dict[str, list[Any]]:
    return _as_lists(_example_class().FromString(framed[12:-4]))


def _as_lists(example: Any) -> dict[str, list[Any]]:
    return {entry.key: _values(entry.value) for entry in example.features.feature}


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:  # twice, since not every remote file can seek
        start = file.read(12)
    # A plain file starts with a length, which may happen to look like gzip's mark.
    is_gzip = start.startswith(_GZIP) and start[8:] != _checksum(start[:8])
    with path.open("rb") as file:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


def encode_record(values: Mapping[str, Stored]) -> bytes:
    """One example, framed as TFRecord does."""
    example = _example_class()()
    for key, value in values.items():
        feature = example.features.feature.add(key=key).value
        getattr(feature, _LISTS[type(value)]).value.append(value)
    record: bytes = example.SerializeToString()
    return b"".join((_frame_start(len(record)), record, _checksum(record)))


def encode_records(columns: Mapping[str, Any]) -> bytes:
    """As `encode_record`, for pyarrow arrays of stored values. A null is left out of its record.

    All that surrounds a value follows from its length, so it is worked out once for each length.
    """
    import numpy as np
    import pyarrow as pa

    pieces = []
    for key, column in columns.items():
        list_number, payload = _payload(column)
        pieces += [_by_length(payload, partial(_entry_start, key.encode(), list_number)), payload]
    entries = _joined(*pieces)
    records = _joined(_by_length(entries, partial(_field_start, 1)), entries)
    crc = np.fromiter(map(google_crc32c.value, records.to_pylist()), np.uint32, len(records))
    masked = (((crc >> 15) | (crc << 17)) + np.uint32(_CRC_MASK)).astype("<u4")
    checksums = pa.array(masked.view("V4"), pa.binary(4)).cast(pa.binary())
    framed = _joined(_by_length(records, _frame_start), records, checksums)
    size = np.frombuffer(framed.buffers()[1], np.int32)[len(framed)]
    return bytes(framed.buffers()[2][:size])


def _payload(column: Any) -> tuple[int, Any]:
    """The field number of the list that holds such values, and each value on the wire."""
    import pyarrow as pa

    if pa.types.is_binary(column.type):
        return 1, column
    if pa.types.is_floating(column.type):
        return 2, column.view(pa.binary(4)).cast(pa.binary())
    return 3, _mapped(column, lambda value: _varint(value % 2**64))


def _mapped(column: Any, function: Callable[[int], bytes]) -> Any:
    import pyarrow as pa

    coded = column.dictionary_encode()
    return pa.array(map(function, coded.dictionary.to_pylist()), pa.binary()).take(coded.indices)


def _by_length(column: Any, function: Callable[[int], bytes]) -> Any:
    import pyarrow.compute as pc

    return _mapped(pc.binary_length(column), function)


def _joined(*columns: Any) -> Any:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*columns, b"", null_handling="replace")


def _entry_start(key: bytes, list_number: int, length: int) -> bytes:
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


def _values(feature: Any) -> list[Any]:
    return [value for name in _LISTS.values() for value in getattr(feature, name).value]


def _checked(data: bytes, checksum: bytes) -> bytes:
    if checksum != _checksum(data):
        raise ValueError("checksum mismatch")
    return data


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + _CRC_MASK) & 0xFFFFFFFF)


@cache
def _example_class() -> Any:
    """`tf.train.Example` by its wire format, on which a map is a list of key-value messages."""
    field = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, Any, bool]]] = {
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
                added.type = kind
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
