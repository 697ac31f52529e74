"""Joins several trained models into one Keras model, which predicts their mean."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import keras
from keras import ops

from tpuexp.catalog.feature import Features, InputFeature, OutputFeature
from tpuexp.network.blocks import make_model, replay
from tpuexp.network.digests import describe_value, operation_digest
from tpuexp.network.network import input_tensors, with_activations
from tpuexp.network.saved import inputs_and_scores
from tpuexp.typing import Tensor

_FOLD_MEAN = "fold_mean"  # how `one_fold` finds these layers in a saved model


class Member(NamedTuple):
    model: keras.Model
    """A model that was loaded for this purpose alone, since its layers may be renamed."""
    features: Features


def shared_features(
    base: Features, members: Sequence[Features]
) -> tuple[Features, list[dict[str, str]]]:
    """Return the features of the joined model, and which of its inputs each member's input reads.

    A column is one input if its type can serve every member from that, and otherwise several.
    """
    inputs: dict[str, InputFeature] = {}
    columns: dict[str, str] = {}
    names_of: dict[str, list[str]] = defaultdict(list)

    def place(column: str, feature: InputFeature) -> str:
        for name in names_of[column]:
            if union := inputs[name]._shared_with(feature):
                inputs[name] = union
                return name
        name = column
        if names_of[column]:
            name = f"{column} ({len(names_of[column]) + 1})"
            while name in base.all or name in inputs:
                name += "_"
            columns[name] = column
        else:
            feature = base.inputs[column]._shared_with(feature) or feature
        inputs[name] = feature
        names_of[column].append(name)
        return name

    sources = [{n: place(own.column_of(n), f) for n, f in own.inputs.items()} for own in members]
    return replace(base, inputs=inputs, columns=columns), sources


def converted_scores(scores: Tensor, own: OutputFeature, wanted: OutputFeature) -> Tensor:
    return scores if own == wanted else own.convert_scores(scores, wanted)


def merged_model(
    base: Features, members: Sequence[Member], weights: Sequence[float] | None, name: str
) -> tuple[keras.Model, Features]:
    """Return one model for all members, with its features. Without `weights`, they are folds.

    Whatever members compute alike, such as a frozen backbone, is computed and stored once.
    """
    features, sources = shared_features(base, [member.features for member in members])
    inputs, calls = input_tensors(features), _SharedCalls()
    terms: dict[str, list[Tensor]] = {output: [] for output in features.outputs}
    for member, source in zip(members, sources, strict=True):
        own_inputs = calls.converted(member.features, features, source, inputs)
        scores = _replay_scores(member, own_inputs, calls.of)
        for output, feature in features.outputs.items():
            own = converted_scores(scores[output], member.features.outputs[output], feature)
            terms[output].append(feature.before_averaging(own))
    means = {}
    for position, (output, feature) in enumerate(features.outputs.items()):
        if weights is None:
            average = keras.layers.Average(name=f"{_FOLD_MEAN}_{position}", dtype="float32")
            mean = average(terms[output])
        else:
            mean, *others = map(ops.multiply, terms[output], weights)
            mean = sum(others, mean)
        means[output] = feature.after_averaging(mean)
    return with_activations(features, name, inputs, means), features


def one_fold(model: keras.Model, features: Features, fold: int) -> keras.Model:
    """Return a model of folds, or an ensemble of such, as only this fold's models predict.

    It has never seen the examples of `Split.folds[fold]`. It shares its weights with `model`.
    """

    def choose(operation: keras.Operation) -> Callable[..., Tensor]:
        is_mean = operation.name.startswith(_FOLD_MEAN)
        return (lambda folds: folds[fold]) if is_mean else operation

    inputs = input_tensors(features)
    scores = _replay_scores(Member(model, features), inputs, choose)
    return with_activations(features, model.name, inputs, scores)


def _replay_scores(
    member: Member,
    inputs: Mapping[str, Tensor],
    swap: Callable[[keras.Operation], Callable[..., Tensor]],
) -> dict[str, Tensor]:
    starts, scores = inputs_and_scores(*member)
    graph = make_model(list(starts.values()), list(scores.values()))
    given = [inputs[name] for name in starts]
    results = replay(graph, given, [], lambda node, _: swap(node.operation))
    return dict(zip(scores, keras.tree.flatten(results), strict=True))


class _SharedCalls:
    """Remembers the calls of earlier members, and gives their results for any equal call."""

    def __init__(self) -> None:
        self._calls: dict[str, list[tuple[keras.Operation, Tensor]]] = defaultdict(list)
        self._digests: dict[keras.Operation, str] = {}

    def of(self, operation: keras.Operation) -> Callable[..., Tensor]:
        return partial(self._call, operation)

    def converted(
        self,
        own: Features,
        shared: Features,
        source: Mapping[str, str],
        inputs: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """Return a member's inputs, computed from those of the joined model."""
        values = {name: inputs[source[name]] for name in own.inputs}
        by_type: dict[type[InputFeature], list[str]] = defaultdict(list)
        for name, feature in own.inputs.items():
            if not feature._parses_like(shared.inputs[source[name]]):
                by_type[type(feature)].append(name)
        for kind, names in by_type.items():
            triples = [(own.inputs[n], shared.inputs[source[n]], values[n]) for n in names]
            values |= zip(names, kind.convert_all(triples), strict=True)
        return values

    def _call(self, operation: keras.Operation, *args: object, **kwargs: object) -> Tensor:
        def describe(value: object) -> object:
            return id(value) if keras.backend.is_keras_tensor(value) else describe_value(value)

        key = json.dumps([type(operation).__qualname__, args, kwargs], default=describe)
        for earlier, result in self._calls[key]:
            if self._digest(earlier) == self._digest(operation):
                return result
        self._calls[key].append((operation, operation(*args, **kwargs)))
        return self._calls[key][-1][1]

    def _digest(self, operation: keras.Operation) -> str:
        if operation not in self._digests:
            self._digests[operation] = operation_digest(operation)
        return self._digests[operation]
