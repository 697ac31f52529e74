"""The splits that a `tpuexp.Learner` is fitted to, each read once and held in memory."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Literal

import keras
import numpy as np

from tpuexp.config.experiment import Experiment
from tpuexp.data.batches import EvaluationBatch, untraced_batches
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.data.stacks import unstacked
from tpuexp.typing import Array, Tensor

SplitName = Literal["train", "validation"]

_VALUES_READ_AT_ONCE = 2_000_000


class TrainingArrays:
    """The implementation of `tpuexp.TrainingData`."""

    inputs: Mapping[str, Tensor]

    def __init__(self, data: Prepared, experiment: Experiment) -> None:
        self.features, self._data, self._experiment = data.features, data, experiment
        self._splits: dict[str, EvaluationBatch] = {}
        self.has_given_weights = False

    def arrays(
        self, split: SplitName, output: str | None = None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        tensors, rows = self._whole(split).tensors, self._labelled(split, output)
        inputs = {key: values[rows] for key, values in tensors["inputs"].items()}
        by_name = unstacked(inputs, self.features.inputs, lambda stack: stack.swapaxes(0, 1))
        targets = {name: tensors["targets"][name][rows] for name in self.features.outputs}
        return {name: by_name[name] for name in self.features.inputs}, targets

    def weights(self, split: SplitName, output: str) -> Array:
        self.has_given_weights = True
        whole, rows = self._whole(split), self._labelled(split, output)
        weights = np.ones(len(rows), np.float32)
        if whole.weights is not None:
            weights *= whole.weights[rows] / whole.weights.mean()
        if by_class := self.features.outputs[output].class_weights(self._experiment.hparams):
            weights *= whole.tensors["targets"][output][rows] @ np.array(by_class)
        return weights

    def validation_batches(self, size: int) -> Iterator[EvaluationBatch]:
        """Yield what `EvaluationBatches` would, without reading the split again."""
        whole = self._whole("validation")
        for start in range(0, len(whole.ids), size):
            real = slice(start, start + size)
            padded = start + np.arange(size) % len(whole.ids[real])
            tensors = keras.tree.map_structure(itemgetter(padded), whole.tensors)
            weights = None if whole.weights is None else whole.weights[real]
            yield EvaluationBatch(whole.ids[real], tensors, weights)

    def _labelled(self, split: SplitName, output: str | None) -> Array:
        """Return the positions of the examples that have that output's label, or all labels."""
        whole = self._whole(split)
        rows = np.arange(len(whole.ids))
        for name, has_label in whole.tensors.get("known", {}).items():
            if output in (None, name):
                rows = rows[has_label[rows] > 0]
        return rows

    def _whole(self, split: SplitName) -> EvaluationBatch:
        if split not in self._splits:
            stored = self._data.splits[split]
            if split == "train" and self._experiment.problem.train_on_validation:
                stored = stored.joined(self._data.splits["validation"])
            self._splits[split] = _as_one_batch(stored)
        return self._splits[split]


def _as_one_batch(split: Split) -> EvaluationBatch:
    size = max(_VALUES_READ_AT_ONCE // values_per_example(split.features), 1)
    batches = list(untraced_batches(split, min(size, split.examples), with_inputs=True))
    tensors = (batch.tensors for batch in batches)
    weights = [batch.weights for batch in batches if batch.weights is not None]
    return EvaluationBatch(
        ids=[name for batch in batches for name in batch.ids],
        tensors=keras.tree.map_structure(lambda *parts: np.concatenate(parts), *tensors),
        weights=np.concatenate(weights) if weights else None,
    )
