"""Reads and writes TFRecord files of `tf.train.Example` without loading TensorFlow."""

import gzip
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tpuexp.catalog.feature import Stored
from tpuexp.core.errors import UserError
from tpuexp.typing import JsonObject

Record = dict[str, list[Any]]
"""An example's values by key. Each list holds bytes, floats or integers, as the writer chose."""

_LISTS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
# A record lies between a header, which is its length and that length's checksum, and its checksum.
HEADER_BYTES, CHECKSUM_BYTES = 12, 4
CRC_MASK = 0xA282EAD8
_GZIP = b"\x1f\x8b"


def read_tfrecord(path: Path) -> Iterator[Record]:
    """Yield each example of a plain or gzipped TFRecord file, as a list of values for each key.

    Raises:
        UserError: The file cannot be read, is damaged or is not a TFRecord file.
    """
    number = 1
    try:
        with _open(path) as file:
            while header := file.read(HEADER_BYTES):
                record = file.read(record_length(_checked(header[:8], header[8:])))
                yield _parse_example(_checked(record, file.read(CHECKSUM_BYTES)))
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
        while header := file.read(HEADER_BYTES):
            yield header + file.read(record_length(header) + CHECKSUM_BYTES)


def parse_record(framed: bytes) -> Record:
    return _parse_example(framed[HEADER_BYTES:-CHECKSUM_BYTES])


def _parse_example(serialized: bytes) -> Record:
    return {
        entry.key: [value for name in _LISTS.values() for value in getattr(entry.value, name).value]
        for entry in _example_class().FromString(serialized).features.feature
    }


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:  # twice, since not every remote file can seek
        start = file.read(HEADER_BYTES)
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
    return b"".join((record_header(len(record)), record, _checksum(record)))


def record_length(header: bytes) -> int:
    return int.from_bytes(header[:8], "little")


def record_header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _checked(data: bytes, checksum: bytes) -> bytes:
    if checksum != _checksum(data):
        raise ValueError("checksum mismatch")
    return data


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + CRC_MASK) & 0xFFFFFFFF)


@cache
def _example_class() -> Any:
    """Define `tf.train.Example` by its wire format, where a map is a list of key-value pairs."""
    repeated = "LABEL_REPEATED"
    messages: dict[str, JsonObject] = {
        "BytesList": {"value": {"type": "TYPE_BYTES", "label": repeated}},
        "FloatList": {"value": {"type": "TYPE_FLOAT", "label": repeated}},
        "Int64List": {"value": {"type": "TYPE_INT64", "label": repeated}},
        "Feature": {
            "bytes_list": {"type_name": ".BytesList"},
            "float_list": {"type_name": ".FloatList"},
            "int64_list": {"type_name": ".Int64List"},
        },
        "Entry": {"key": {"type": "TYPE_STRING"}, "value": {"type_name": ".Feature"}},
        "Features": {"feature": {"type_name": ".Entry", "label": repeated}},
        "Example": {"features": {"type_name": ".Features"}},
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (name, settings) in enumerate(fields.items(), start=1):
            message.field.add(name=name, number=number, **settings)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
