"""Where each record lies, so that a host can shuffle all examples and read only its own."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tpuexp.typing import Tensor

_HEADER, _FOOTER = 12, 4
_LARGE_RECORD = 8192  # bytes; below that, reading through a file beats seeking in it


def is_worth_indexing(files: Sequence[str], examples: int) -> bool:
    """Not in an object store, from which TensorFlow fetches megabytes for every seek."""
    if any("://" in file for file in files):
        return False
    return sum(Path(file).stat().st_size for file in files) >= examples * _LARGE_RECORD


class RecordIndex:
    def __init__(self, files: Sequence[str]) -> None:
        self._files = list(files)
        places = [_places(number, Path(file)) for number, file in enumerate(files)]
        self._starts = np.cumsum([0, *map(len, places)])
        self._places = np.concatenate(places)

    def places(self, file: Tensor) -> Any:
        """A dataset to stand for that file's records."""
        number = tf.argmax(tf.equal(self._files, file))
        start, end = tf.unstack(tf.gather(self._starts, [number, number + 1]))
        return tf.data.Dataset.from_tensor_slices(tf.constant(self._places)[start:end])

    def records(self, places: Tensor) -> Tensor:
        def read(place: Tensor) -> Any:
            number, before, length, after = tf.unstack(place)
            file = tf.gather(self._files, number)
            return tf.data.FixedLengthRecordDataset(file, length, before, after, length)

        read = tf.autograph.experimental.do_not_convert(read)
        records = tf.data.Dataset.from_tensor_slices(places).flat_map(read)
        return records.batch(places.shape[0], drop_remainder=True).get_single_element()


def _places(number: int, path: Path) -> Any:
    """For each record: its file's number, and the bytes before it, in it and after it."""
    size, places = path.stat().st_size, []
    with path.open("rb", buffering=0) as file:
        while header := file.read(_HEADER):
            (length,) = struct.unpack("<Q", header[:8])
            places.append((number, file.tell(), length, size - file.tell() - length))
            file.seek(length + _FOOTER, os.SEEK_CUR)
    return np.array(places, np.int64).reshape(-1, 4)
