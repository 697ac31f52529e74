"""From a batch of records to tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tpuexp.catalog.feature import Feature, InputFeature
from tpuexp.data.shards import ID_KEY, Split, missing_key, record_key
from tpuexp.typing import Batch, Inputs, Tensor


@dataclass(frozen=True)
class Parser:
    split: Split
    in_step: bool = False
    """Whether the inputs that have a `StepTransform` are left to it, each as a dict of its
    `values` and of what is `drawn` for them."""

    @property
    def features(self) -> Mapping[str, InputFeature]:
        """The inputs as the network takes them."""
        return self.split.features.at_size(self.split.image_size).inputs

    def inputs(self, records: Tensor) -> tuple[Tensor, Inputs]:
        """With the ids."""
        features, reduced = self.split.features.inputs, self.features
        stored, inputs = tf.io.parse_example(records, _schema(features)), Inputs()
        for name, feature in features.items():
            transform = feature.step_transform() if self.in_step else None
            values = (transform or feature).parse(stored[record_key(name)])
            values = tf.ensure_shape(values, [records.shape[0], *feature.shape])
            if transform:
                values = {"values": values, "drawn": {}}
            elif reduced[name].shape != feature.shape:
                values = tf.image.resize(values, reduced[name].shape[:2], antialias=True)
            inputs[name] = values
        return stored[ID_KEY], inputs

    def labels(self, records: Tensor) -> tuple[Tensor, Batch]:
        """The ids, and whichever of `targets` and `known` the split has."""
        outputs = self.split.features.outputs if self.split.labelled else {}
        with_blanks = self.split.blank_labels if self.split.labelled else {}
        schema = {missing_key(name): tf.io.FixedLenFeature([], tf.int64, 0) for name in with_blanks}
        stored = tf.io.parse_example(records, schema | _schema(outputs))
        targets = {
            name: tf.ensure_shape(f.parse(stored[record_key(name)]), [records.shape[0], *f.shape])
            for name, f in outputs.items()
        }
        known = {name: 1 - tf.cast(stored[missing_key(name)], tf.float32) for name in with_blanks}
        labels = {"targets": targets, "known": known}
        return stored[ID_KEY], {group: values for group, values in labels.items() if values}


def _schema(features: Mapping[str, Feature]) -> dict[str, Any]:
    dtypes = {record_key(name): tf.as_dtype(f.stored_as) for name, f in features.items()}
    return {
        key: tf.io.FixedLenFeature([], dtype)
        for key, dtype in {ID_KEY: tf.string, **dtypes}.items()
    }
