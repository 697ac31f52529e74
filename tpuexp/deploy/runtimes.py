"""Runs a model on stored values. A run's runtime is here, and each export's is in `exports/`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import Features, Stored
from tpuexp.network.joins import in_model_order
from tpuexp.network.saved import load_model, split_model
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.engines.tf_convolutions import constant_kernels, convolution_kernels
from tpuexp.typing import Array, Tensor

Columns = Mapping[str, Sequence[Stored]]
Arrays = dict[str, Array]


class Runtime(ABC):
    """A loaded model, with the parsing of its inputs."""

    def __init__(self, features: Features) -> None:
        self.features = features

    def scores(self, stored: Columns) -> Arrays:
        """Return each output's raw scores."""
        return self.run(self.inputs(stored))

    def inputs(self, stored: Columns) -> Arrays:
        """Parse stored values into the model's inputs, by feature name."""
        columns = [tf.constant(stored[n], f.stored_as) for n, f in self.features.inputs.items()]
        return {name: values.numpy() for name, values in self._parse(*columns).items()}

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays: ...

    @cached_property
    def _parse(self) -> tf.types.experimental.ConcreteFunction:
        inputs = self.features.inputs

        def parse(*columns: Tensor) -> dict[str, Tensor]:
            return {n: f.parse(c) for (n, f), c in zip(inputs.items(), columns, strict=True)}

        specs = [tf.TensorSpec([None], feature.stored_as) for feature in inputs.values()]
        return tf.function(parse, autograph=False).get_concrete_function(*specs)


class RunRuntime(Runtime):
    """A run's Keras model. It runs in float32, because half precision is slow on most CPUs."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(run.features())
        model = run.experiment().model
        self.full_model = load_model(run.model_file, model, self.features, float32=True)
        parts = split_model(self.full_model, self.features)
        self._model, self._joins = parts.generation_model or parts.train_model, parts.joins

    def scoring(self, parsed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = in_model_order(dict(parsed), self.features, self._joins)
        with constant_kernels(self._model):
            return dict(self._model(inputs, training=False))

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that a trace of `scoring` reads. It holds the other weights itself."""
        constant = set(map(id, convolution_kernels(self._model)))
        return [v.value for v in self.full_model.variables if id(v) not in constant]

    def run(self, inputs: Arrays) -> Arrays:
        scores = self._traced(*(tf.constant(inputs[name]) for name in self.features.inputs))
        return {name: np.asarray(values) for name, values in scores.items()}

    @cached_property
    def _traced(self) -> tf.types.experimental.ConcreteFunction:
        inputs = self.features.inputs

        def score(*parsed: Tensor) -> dict[str, Tensor]:
            return self.scoring(dict(zip(inputs, parsed, strict=True)))

        specs = [tf.TensorSpec([None, *f.shape], f.dtype) for f in inputs.values()]
        return tf.function(score, autograph=False).get_concrete_function(*specs)
