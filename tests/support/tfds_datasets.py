"""Small data sets for TensorFlow Datasets. As `sitecustomize`, it makes them known to a process."""

import os
import sys

if any(argument.endswith(".tfds_process") for argument in sys.orig_argv):
    import numpy as np
    import tensorflow_datasets as tfds

    kinds = tfds.features

    class Shades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": kinds.Image(shape=(6, 6, 1)),
                "label": kinds.ClassLabel(names=["dark", "grey", "light"]),
                "name": kinds.Text(),
                "facts": {"level": np.float32, "is_even": np.bool_},
                "pair": kinds.Tensor(shape=(2,), dtype=np.int32),
                "history": kinds.Sequence(np.float32),
                "marks": kinds.Sequence(kinds.ClassLabel(names=["dot", "dash"])),
                "sound": kinds.Audio(sample_rate=32_000),
                "box": kinds.BBoxFeature(),
            }
            return self.dataset_info_from_configs(
                features=kinds.FeaturesDict(features), supervised_keys=("image", "label")
            )

        def _split_generators(self, manager):
            count = int(manager.download(os.environ["SHADES_URL"]).read_text())
            return {
                "train": self._generate_examples(count, True),
                "extra": self._generate_examples(9, True),
                "test": self._generate_examples(6, False),
            }

        def _generate_examples(self, count, is_labelled):
            for row in range(count):
                yield (
                    row,
                    {
                        "image": np.full((6, 6, 1), row % 3 * 120, np.uint8),
                        "label": row % 3 if is_labelled else -1,
                        "name": f"shade {row}",
                        "facts": {"level": row, "is_even": row % 2 == 0},
                        "pair": [row, 1],
                        "history": [1.0] * (1 + row % 3),
                        "marks": [0, 1][: row % 3],
                        "sound": (1000 * np.sin(np.arange(6400) / (1 + row))).astype(np.int64),
                        "box": kinds.BBox(0.0, 0.0, 1.0, 1.0),
                    },
                )
