"""A model that answers examples, with the same `store`, `parse` and `decode` as `predict`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tpuexp.catalog.feature import OutputFeature, UnusableValue
from tpuexp.catalog.problem import Problem
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.storing import stored_column
from tpuexp.deploy.exports import exporting
from tpuexp.deploy.exports.metadata import Description
from tpuexp.deploy.placement import serving_trainer
from tpuexp.deploy.serving.protocol import Fields, Refusal, fields_of, value_for
from tpuexp.runs.folder import Folder, readable_folder
from tpuexp.runs.sweep_folder import open_run
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.deploy.runtimes import Runtime


@dataclass(frozen=True)
class Example:
    where: str
    """As an error names it."""
    values: Fields
    """Files are stored already."""


class InferenceService:
    def __init__(self, problem: Problem, model: "Runtime", most_at_once: int) -> None:
        self._problem, self._model, self.most_at_once = problem, model, most_at_once
        self.features = model.features
        self.files = [name for name, f in self.features.inputs.items() if f.raw_type == "file"]
        self.labels: dict[str, list[str]] = {}
        """Once it is warm: for each output that has probabilities, what they are of."""

    def read(self, examples: Sequence[Any], places: Sequence[str]) -> list[Example]:
        """What each request does by itself, so that files are decoded side by side."""
        names = list(self.features.inputs)
        return [
            Example(where, {name: self._value(name, fields[name], where) for name in names})
            for example, where in zip(examples, places, strict=True)
            for fields in [fields_of(example, names, where)]
        ]

    def answer(self, examples: Sequence[Example]) -> list[Fields]:
        stored = {name: self._stored(name, examples) for name in self.features.inputs}
        return [
            answer
            for span in self._spans(len(examples))
            for answer in self._answers({name: column[span] for name, column in stored.items()})
        ]

    def warm_up(self) -> None:
        """Every size of batch once, since kernels are chosen or compiled for each."""
        inputs = self.features.inputs
        blank = {name: inputs[name].store(None) if name in self.files else None for name in inputs}
        try:
            for power in range(self.most_at_once.bit_length()):
                self.answer([Example("a blank example", blank)] * 2**power)
        except Refusal as error:
            raise UserError(
                f"Cannot warm up on {error}", "A feature type must take blanks."
            ) from error

    def _value(self, name: str, given: Any, where: str) -> Any:
        feature = self.features.inputs[name]
        try:
            if given is None and self.files == list(self.features.inputs) == [name]:
                raise UnusableValue("it is null, and the model has no other input")
            value = self._problem.cleaned(self.features, name, value_for(feature, given))
            return feature.store(value) if name in self.files else value
        except UnusableValue as reason:
            raise Refusal(f"{where}, field {name}: {reason}.") from None

    def _stored(self, name: str, examples: Sequence[Example]) -> list[Any]:
        values, reasons = [example.values[name] for example in examples], dict[int, str]()
        if name in self.files:
            return values
        stored = stored_column(self.features.inputs[name], values, reasons)
        for row, reason in reasons.items():
            raise Refusal(f"{examples[row].where}, field {name}: {reason}.")
        return list(stored.to_pylist())

    def _answers(self, stored: Mapping[str, Any]) -> list[Fields]:
        scores, columns = self._model.scores(stored), {}
        for name, feature in self.features.outputs.items():
            columns[name] = _predictions(feature, scores[name])
            if by_label := feature.probabilities(scores[name]):
                key = self.features.metric_name(name, "probabilities")
                columns[key + "_" * (key == name)] = list(zip(*by_label.values(), strict=True))
                if name not in self.labels:
                    self.labels[name] = [key.removeprefix("probability_") for key in by_label]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _spans(self, count: int) -> Iterator[slice]:
        """Of powers of two: each new size of batch would cost time, and memory that stays."""
        start = 0
        while start < count:
            size = 2 ** (min(count - start, self.most_at_once).bit_length() - 1)
            yield slice(start, start := start + size)


def opener(location: str, trainer: str = "auto") -> Callable[[], tuple[Problem, "Runtime"]]:
    """It checks what it can at once, and returns a function that loads the problem and model."""
    path = readable_folder(location)
    if not path.exists():
        raise UserError(f"{path} does not exist.", "Give a run, a sweep or an export.")
    if path.is_dir() and Folder(path).is_started:
        run = open_run(path)
        problem, features = run.experiment().problem, run.features()
    else:
        run, description = None, Description.beside(path)
        problem, features = description.restored()
        if description.export != "savedmodel":
            if trainer == "gpu":
                raise UserError(f"{path} runs on the CPU. For a GPU, serve its run.")
            trainer = "cpu"
    for name, feature in features.inputs.items():
        if not feature.raw_type:
            raise UserError(
                f"The input {name} cannot be served: its type {feature.name} has no raw_type.",
                "Its plugin must say with that what a request may give it.",
            )

    def load() -> tuple[Problem, "Runtime"]:
        runtime.load_tensorflow()
        # Left to itself, TensorFlow would take all the memory of every GPU.
        notify(f"Device: {runtime.connect(serving_trainer(trainer)).description}")
        from tpuexp.deploy.runtimes import RunRuntime

        with runtime.quietly():
            return problem, RunRuntime(run) if run else exporting.load(path, description)

    return load


def _predictions(feature: OutputFeature, scores: Any) -> Sequence[Any]:
    """As `predict` writes them, but several numbers are a list here, and not one text."""
    numbers = feature.numbers(np.zeros((len(scores), *feature.shape)), scores)
    return numbers[1].tolist() if numbers and numbers[1].shape[1] > 1 else feature.decode(scores)
