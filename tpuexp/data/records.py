"""TFRecord files of `tf.train.Example`, read and written without loading TensorFlow."""

import struct
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tpuexp.catalog.feature import Stored
from tpuexp.errors import UserError

_LISTS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def read_tfrecord(path: Path) -> Iterator[dict[str, list[Any]]]:
    """Each example of an uncompressed TFRecord file, as a list of values for each key."""
    with path.open("rb") as file:
        number = 0
        while header := file.read(12):
            number += 1
            try:
                length = _checked(header[:8], header[8:])
                record = file.read(struct.unpack("<Q", length)[0])
                example = _example_class().FromString(_checked(record, file.read(4)))
            except (ValueError, DecodeError) as error:
                raise UserError(
                    f"{path} is cut short, damaged or not a TFRecord file (at record {number}).",
                    "Download or copy it again.",
                ) from error
            yield {entry.key: _values(entry.value) for entry in example.features.feature}


def encode_record(values: Mapping[str, Stored]) -> bytes:
    """One example, framed as TFRecord does."""
    example = _example_class()()
    for key, value in values.items():
        feature = example.features.feature.add(key=key).value
        getattr(feature, _LISTS[type(value)]).value.append(value)
    record: bytes = example.SerializeToString()
    length = struct.pack("<Q", len(record))
    return b"".join((length, _checksum(length), record, _checksum(record)))


def _values(feature: Any) -> list[Any]:
    return [value for name in _LISTS.values() for value in getattr(feature, name).value]


def _checked(data: bytes, checksum: bytes) -> bytes:
    if checksum != _checksum(data):
        raise ValueError("checksum mismatch")
    return data


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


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
