"""Indexes where each record lies, so that a host can shuffle all examples and read only its own."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpuexp.data.augmenting import no_autograph
from tpuexp.data.records import CHECKSUM_BYTES, HEADER_BYTES, record_length

_LARGE_RECORD = 8192  # bytes; below that, reading through a file beats seeking in it


def is_worth_indexing(files: Sequence[str], examples: int) -> bool:
    if any("://" in file for file in files):  # TensorFlow would fetch megabytes for every seek
        return False
    return sum(Path(file).stat().st_size for file in files) >= examples * _LARGE_RECORD


class RecordIndex:
    def __init__(self, files: Sequence[str]) -> None:
        self._files = list(files)
        positions = [_scan(number, Path(file)) for number, file in enumerate(files)]
        self._starts = np.cumsum([0, *map(len, positions)])
        self._positions = np.concatenate(positions)

    def positions(self, file: tf.Tensor) -> tf.data.Dataset:
        """Return the positions of a file's records, to be shuffled in place of the records."""
        number = tf.argmax(tf.equal(self._files, file))
        start, end = tf.unstack(tf.gather(self._starts, [number, number + 1]))
        return tf.data.Dataset.from_tensor_slices(tf.constant(self._positions)[start:end])

    def read(self, positions: tf.Tensor) -> tf.Tensor:
        """Return the records at these positions."""

        def read_one(position: tf.Tensor) -> tf.data.Dataset:
            number, before, length, after = tf.unstack(position)
            file = tf.gather(self._files, number)
            return tf.data.FixedLengthRecordDataset(file, length, before, after, length)

        records = tf.data.Dataset.from_tensor_slices(positions).flat_map(no_autograph(read_one))
        return records.batch(positions.shape[0], drop_remainder=True).get_single_element()


def _scan(number: int, path: Path) -> NDArray[np.int64]:
    """Return a row for each record: the file's number, and the bytes before, in and after it."""
    size, positions = path.stat().st_size, []
    with path.open("rb", buffering=0) as file:
        while header := file.read(HEADER_BYTES):
            length = record_length(header)
            positions.append((number, file.tell(), length, size - file.tell() - length))
            file.seek(length + CHECKSUM_BYTES, os.SEEK_CUR)
    return np.array(positions, np.int64).reshape(-1, 4)
