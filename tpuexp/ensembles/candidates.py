"""Opens the runs that an ensemble may be made of, and checks that they can be compared."""

from dataclasses import dataclass, replace
from functools import cached_property

import keras
import numpy as np

from tpuexp.catalog.feature import OutputFeature
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.data.batches import EvaluationBatch, untraced_batches
from tpuexp.data.run_shards import prepared_data, prepared_for_model
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.network.merging import Member
from tpuexp.network.saved import load_model
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.predictors import KerasPredictor, scoring_batch_size
from tpuexp.training.stored_scores import HeldOutScores, from_bytes, held_out_scores


@dataclass
class Candidate:
    label: str
    """What the ensemble calls it."""
    run: RunFolder
    hardware: Hardware

    @cached_property
    def experiment(self) -> Experiment:
        return self.run.experiment()

    @cached_property
    def data(self) -> Prepared:
        """Its examples as it was trained on them, with the settings of its own features."""
        outputs = self.run.features().outputs.items()
        return prepared_data(self.run).with_settings({n: f.network_settings() for n, f in outputs})

    @cached_property
    def scores(self) -> HeldOutScores:
        file = self.run.scores_file
        if stored := from_bytes(file.read_bytes() if file.is_file() else b""):
            return stored[0]
        data = prepared_for_model(self.run)
        with self.hardware.scope():
            model = self.load().model
        batch_size = scoring_batch_size(data.splits["validation"], self.hardware)
        return held_out_scores(
            KerasPredictor(model, data.features, self.hardware, batch_size), data
        )

    @cached_property
    def validation(self) -> EvaluationBatch:
        return all_labels(self.data.splits["validation"])

    @property
    def breadth(self) -> tuple[int, int]:
        """How much of the data it reads. The broadest member's problem serves the ensemble."""
        features = self.data.features
        return len(features.inputs), values_per_example(features)

    def load(self) -> Member:
        features = self.run.features()
        return Member(load_model(self.run.model_file, self.experiment.model, features), features)

    def why_unlike(self, other: "Candidate") -> str:
        """Return why it cannot be in an ensemble that reads the other's data, or else ""."""
        own, theirs = self.data.features, other.data.features
        if own.outputs.keys() != theirs.outputs.keys():
            return "they predict different columns"
        if len(self.data.folds) != len(other.data.folds):
            return "they differ in problem.folds"
        if own.sample_weight != theirs.sample_weight:
            return "they differ in problem.sample_weight"
        if self.experiment.problem.test_fraction != other.experiment.problem.test_fraction:
            return "they differ in problem.test_fraction"
        if not self._has_validation_of(other):
            return "they were validated on different examples"
        for name, output in own.outputs.items():
            if not _predict_alike(output, theirs.outputs[name]):
                return f"they predict {name} in different ways"
        for name, feature in own.inputs.items():
            if name not in theirs.inputs:
                return f"each reads a column that the other does not, such as {name}"
            if feature.base_type != theirs.inputs[name].base_type:
                return f"they read {name} as different types"
        return ""

    def has_test_of(self, other: "Candidate") -> bool:
        if "test" not in self.scores or "test" not in other.scores:
            return False
        own, theirs = self.data.splits["test"], other.data.splits["test"]
        return own.digest == theirs.digest or _same_labels(own, theirs)

    def _has_validation_of(self, other: "Candidate") -> bool:
        own, theirs = self.data.splits["validation"], other.data.splits["validation"]
        if [fold.examples for fold in own.folds] != [fold.examples for fold in theirs.folds]:
            return False
        return own.digest == theirs.digest or _same_labels(own, theirs)


def all_labels(split: Split) -> EvaluationBatch:
    return next(untraced_batches(split, split.examples, with_inputs=False))


def _same_labels(first: Split, second: Split) -> bool:
    """Compare the ids and the labels. Both are parsed in one way, since each has its statistics."""
    own, theirs = all_labels(first), all_labels(replace(second, features=first.features))
    if own.ids != theirs.ids:
        return False
    pairs = (keras.tree.flatten(batch.tensors["targets"]) for batch in (own, theirs))
    return all(map(np.array_equal, *pairs))


def _predict_alike(first: OutputFeature, second: OutputFeature) -> bool:
    if type(first) is not type(second) or first.shape != second.shape:
        return False
    if classes := [name for name, _ in first.class_counts()]:
        return classes == [name for name, _ in second.class_counts()]
    can_convert = type(first).convert_scores is not OutputFeature.convert_scores
    return can_convert or first._parses_like(second)
