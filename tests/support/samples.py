"""Small files for tests to read."""

import io
import socket
from pathlib import Path

import numpy as np
from PIL import Image

from tpuexp.data.records import read_tfrecord

COLOURS = {"blue": (40, 40, 210), "green": (40, 210, 40), "red": (210, 40, 40)}


def photo(colour, seed=0, size=(24, 20)):
    noise = np.random.default_rng(seed).integers(-35, 36, (size[1], size[0], 3))
    return Image.fromarray((np.array(COLOURS.get(colour, colour)) + noise).astype(np.uint8))


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def save(path, image, kind="JPEG", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encoded(image, kind, **options))


def class_folders(root, each=10, seed=0):
    for position, colour in enumerate(COLOURS):
        for number in range(each):
            image = photo(colour, seed + 1000 * position + number)
            save(Path(root, colour, f"{number}.jpg"), image)
    return Path(root)


def images(root, size=16):
    return "problem=images", f"problem.path={root}", f"problem.image_size={size}"


def on_backbone(photos, backbone, size=16):
    model = "model=resnet", f"model.weights={backbone}"
    return *images(photos, size), *model, "hparams=linear_probe", "hparams.epochs=3"


TEST_IDS = ["260517e44", "007", "1e5", "0012", "abc", "12.50", "true"]
PETAL_CLASSES = {0: "blue", 49: "green", 103: "red"}


def petals(root, size=32, keys=("image", "class")):
    """The competition's layout, written by TensorFlow itself."""
    import tensorflow as tf

    def feature(value):
        if isinstance(value, int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))

    folder = Path(root, f"tfrecords-jpeg-{size}x{size}")
    splits = {"train": [f"t{n}" for n in range(36)], "val": [f"v{n}" for n in range(12)]}
    for seed, (split, ids) in enumerate({**splits, "test": TEST_IDS}.items()):
        (folder / split).mkdir(parents=True)
        for shard, members in enumerate((ids[:5], ids[5:])):
            file = folder / split / f"{shard:02d}-{size}x{size}-{len(members)}.tfrec"
            with tf.io.TFRecordWriter(str(file)) as writer:
                for name in members:
                    label = petal_class(ids.index(name))
                    image = photo(PETAL_CLASSES[label], 100 * seed + ids.index(name), (size, size))
                    values = {"id": name.encode(), keys[0]: encoded(image)}
                    values |= {} if split == "test" else {keys[1]: label}
                    features = tf.train.Features(feature={k: feature(v) for k, v in values.items()})
                    writer.write(tf.train.Example(features=features).SerializeToString())
    return Path(root)


def petal_class(position):
    return list(PETAL_CLASSES)[position % 3]


def small_backbone(path, seed=0):
    """Three residual blocks, saved as a user would save a backbone."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(seed)
    pixels = keras.Input((None, None, 3))
    hidden = layers.Conv2D(8, 3, strides=2, padding="same")(layers.Rescaling(1 / 64, -2)(pixels))
    for block in range(3):
        branch = layers.Conv2D(8, 3, padding="same", name=f"block{block}_conv")(hidden)
        branch = layers.BatchNormalization(name=f"block{block}_norm")(branch)
        branch = layers.Dropout(0.3, name=f"block{block}_drop")(layers.ReLU()(branch))
        hidden = layers.Add()([hidden, branch])
    keras.Model(pixels, hidden, name="small").save(path)
    return Path(path)


def records_of(split):
    return [record for file in split.files for record in read_tfrecord(Path(file))]


def ids_of(split):
    return [record["id"][0].decode() for record in records_of(split)]


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*")
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
