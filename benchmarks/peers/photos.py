"""The input pipeline that the peers for photos share, as TensorFlow's tutorials build one."""

import json
from pathlib import Path
from typing import Any

import tensorflow as tf

SIZE = 224
BATCH = 64


def splits(source: str) -> tuple[Any, Any, int]:
    """Training and validation examples, and how many classes there are.

    `source` is a Petals folder, or a JSON file that lists each split's photos.
    """
    if Path(source).is_dir():
        return _records(source, "train"), _records(source, "val"), 104
    listed = json.loads(Path(source).read_text())
    classes = sorted({Path(file).parent.name for file in listed["train"]})
    return _files(listed["train"], classes), _files(listed["validation"], classes), len(classes)


def _files(files: list[str], classes: list[str]) -> Any:
    def load(file: Any, label: Any) -> Any:
        image = tf.io.decode_jpeg(tf.io.read_file(file), 3)
        side = tf.reduce_min(tf.shape(image)[:2])
        image = tf.image.resize(tf.image.resize_with_crop_or_pad(image, side, side), (SIZE, SIZE))
        return tf.cast(image, tf.uint8), tf.one_hot(label, len(classes))

    labels = [classes.index(Path(file).parent.name) for file in files]
    return tf.data.Dataset.from_tensor_slices((files, labels)).map(load, tf.data.AUTOTUNE)


def _records(folder: str, split: str) -> Any:
    def load(record: Any) -> Any:
        values = tf.io.parse_single_example(record, schema)
        image = tf.reshape(tf.io.decode_jpeg(values["image"], 3), (SIZE, SIZE, 3))
        return image, tf.one_hot(values["class"], 104)

    schema = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "class": tf.io.FixedLenFeature([], tf.int64),
    }
    files = sorted(map(str, Path(folder).glob(f"*{SIZE}x{SIZE}/{split}/*.tfrec")))
    return tf.data.TFRecordDataset(files).map(load, tf.data.AUTOTUNE)
