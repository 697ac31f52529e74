"""Predicts for requests, with the same `store`, `parse` and `decode` as `tpuexp predict`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tpuexp.catalog.feature import OutputFeature, Stored, UnusableValue
from tpuexp.catalog.problem import Problem
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.storing import stored_column
from tpuexp.deploy.exports import exporting
from tpuexp.deploy.exports.metadata import ExportMetadata
from tpuexp.deploy.placement import serving_trainer
from tpuexp.deploy.serving.protocol import RequestError, example_fields, raw_value
from tpuexp.runs.folder import Folder, readable_folder
from tpuexp.runs.sweep_folder import open_run
from tpuexp.training import runtime
from tpuexp.typing import Array, JsonObject

if TYPE_CHECKING:
    from tpuexp.deploy.runtimes import Runtime


@dataclass(frozen=True)
class ParsedExample:
    location: str
    """How an error message refers to it, such as `instances[3]`."""
    values: JsonObject
    """Files are in their stored form already. Other values are converted batch by batch."""


class InferenceService:
    """Parses examples and predicts for them. It knows nothing of HTTP."""

    def __init__(self, problem: Problem, model: "Runtime", max_batch_size: int) -> None:
        self._problem, self._model, self.max_batch_size = problem, model, max_batch_size
        self.features = model.features.by_column()
        """The features as requests know them."""
        self._inputs = model.features.inputs
        self.file_inputs = [n for n, f in self.features.inputs.items() if f.raw_type == "file"]
        self.labels: dict[str, list[str]] = {}
        """For each output with probabilities, their labels in order. Set by the warm-up."""

    def parse(self, examples: Sequence[object], locations: Sequence[str]) -> list[ParsedExample]:
        """Parse one request. Requests do this in their own threads, to decode files in parallel."""
        names = list(self.features.inputs)
        parsed = []
        for example, location in zip(examples, locations, strict=True):
            fields = example_fields(example, names, location)
            values = {name: self._parse_field(name, fields, location) for name in self._inputs}
            parsed.append(ParsedExample(location, values))
        return parsed

    def predict(self, examples: Sequence[ParsedExample]) -> list[JsonObject]:
        stored = {name: self._stored_column(name, examples) for name in self._inputs}
        predictions = []
        for rows in self._batch_slices(len(examples)):
            predictions += self._predict_batch({name: stored[name][rows] for name in stored})
        return predictions

    def warm_up(self) -> None:
        """Run each batch size once, because kernels are chosen or compiled for each."""
        empty = {
            n: f.store(None) if f.raw_type == "file" else None for n, f in self._inputs.items()
        }
        try:
            for power in range(self.max_batch_size.bit_length()):
                self.predict([ParsedExample("an empty example", empty)] * 2**power)
        except RequestError as error:
            raise UserError(
                f"Cannot warm up on {error}", "A feature type must accept missing values."
            ) from error

    def _parse_field(self, key: str, fields: Mapping[str, object], location: str) -> object:
        feature, name = self._inputs[key], self._model.features.column_of(key)
        try:
            if fields[name] is None and self.file_inputs == list(self.features.inputs) == [name]:
                raise UnusableValue("it is null, and the model has no other input")
            value = self._problem.cleaned(self.features, name, raw_value(feature, fields[name]))
            return feature.store(value) if feature.raw_type == "file" else value
        except UnusableValue as reason:
            raise RequestError(f"{location}, field {name}: {reason}.") from None

    def _stored_column(self, name: str, examples: Sequence[ParsedExample]) -> list[Stored]:
        values, reasons = [example.values[name] for example in examples], dict[int, str]()
        if self._inputs[name].raw_type == "file":
            return values
        stored = stored_column(self._inputs[name], values, reasons)
        for row, reason in reasons.items():
            field = self._model.features.column_of(name)
            raise RequestError(f"{examples[row].location}, field {field}: {reason}.")
        return list(stored.to_pylist())

    def _predict_batch(self, stored: Mapping[str, list[Stored]]) -> list[JsonObject]:
        scores, columns = self._model.scores(stored), {}
        for name, feature in self.features.outputs.items():
            columns[name] = _predictions(feature, scores[name])
            by_step = feature._by_step(scores[name]).items()
            for suffix, rows in (pair for pair in by_step if pair[0]):  # a forecast's quantiles
                columns[name + suffix] = [row if len(row) > 1 else row[0] for row in rows]
            if by_label := feature.probabilities(scores[name]):
                key = self.features.metric_name(name, "probabilities")
                key = f"{key}_" if key == name else key
                columns[key] = list(zip(*by_label.values(), strict=True))
                if name not in self.labels:
                    self.labels[name] = [key.removeprefix("probability_") for key in by_label]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _batch_slices(self, count: int) -> Iterator[slice]:
        """Split into powers of two, since each new batch size costs time and keeps memory."""
        start = 0
        while start < count:
            size = 2 ** (min(count - start, self.max_batch_size).bit_length() - 1)
            yield slice(start, start + size)
            start += size


def service_loader(location: str, trainer: str, max_batch: int) -> Callable[[], InferenceService]:
    """Make the quick checks now, and return a function that loads the model."""
    path = readable_folder(location)
    if not path.exists():
        raise UserError(f"{path} does not exist.", "Give a run, a sweep or an export.")
    if path.is_dir() and Folder(path).is_started:
        run = open_run(path)
        problem, features = run.experiment().problem, run.features()
    else:
        run, metadata = None, ExportMetadata.read(path)
        problem, features = metadata.problem_and_features()
        if metadata.export != "savedmodel":
            if trainer == "gpu":
                raise UserError(f"{path} runs on the CPU. For a GPU, serve its run.")
            trainer = "cpu"
    for name, feature in features.inputs.items():
        if not feature.raw_type:
            raise UserError(
                f"The input {name} cannot be served: its type {feature.name} has no raw_type.",
                "Its plugin must set raw_type, which says what a request may send.",
            )

    def load() -> InferenceService:
        runtime.load_tensorflow()
        # Left to itself, TensorFlow would take all the memory of every GPU.
        notify(f"Device: {runtime.connect(serving_trainer(trainer)).description}")
        from tpuexp.deploy.runtimes import RunRuntime

        with runtime.hold_stderr():
            model = RunRuntime(run) if run else exporting.load(path, metadata, features)
        return InferenceService(problem, model, max_batch)

    return load


def _predictions(feature: OutputFeature, scores: Array) -> Sequence[object]:
    """Decode as `tpuexp predict` does, but return a vector as a list and not as text."""
    numbers = feature.numbers(np.zeros((len(scores), *feature.shape)), scores)
    return numbers[1].tolist() if numbers and numbers[1].shape[1] > 1 else feature.decode(scores)
