"""Finds what a model gets wrong on a split, batch by batch and in bounded memory."""

import base64
import heapq
import io
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice

import numpy as np
from PIL import Image

from tpuexp.catalog.feature import Feature, Features, OutputFeature, Stored
from tpuexp.data.cache import path_or_url
from tpuexp.data.records import framed_records, parse_record
from tpuexp.data.shards import Split, record_key
from tpuexp.evaluation.curves import class_curves
from tpuexp.evaluation.scoring import BatchPredictions
from tpuexp.typing import Array, JsonObject

_MAX_OUTPUTS = 12
_MAX_INPUTS = 40
_MAX_IMAGES = 3
_MAX_TEXT_LENGTH = 400
_THUMBNAIL_SIDE = 160

_Record = Mapping[str, Sequence[Stored]]
_MAX_MISTAKES = 24
_MAX_SAMPLES = 12
_BINS = 10  # Of confidence, for the calibration plot.
_MAX_POINTS = 2000
_MAX_SERIES_ROWS = 400
_MAX_SERIES = 20
_MAX_CLASSES_WITH_CURVES = 8
_MAX_CURVE_ROWS = 500_000


def analyze_errors(batches: Iterable[BatchPredictions], split: Split) -> dict[str, JsonObject]:
    """Return the error analysis of each output, as a run stores it in findings.json."""
    outputs = islice(split.features.outputs.items(), _MAX_OUTPUTS)
    accumulators = {name: _accumulator_for(feature, split) for name, feature in outputs}
    start = 0
    for batch in batches:
        positions = start + np.arange(len(batch.ids))
        start += len(batch.ids)
        weights = np.ones(len(batch.ids)) if batch.weights is None else batch.weights
        for name, accumulator in accumulators.items():
            labelled = batch.has_label(name)
            if labelled.any():
                rows = PredictionRows(
                    positions=positions[labelled],
                    ids=list(compress(batch.ids, labelled)),
                    targets=batch.targets[name][labelled],
                    scores=batch.scores[name][labelled],
                    losses=batch.losses[name][labelled],
                    weights=weights[labelled],
                )
                accumulator.update(rows)
    analyses = {name: accumulator.result() for name, accumulator in accumulators.items()}
    _add_stored_values(analyses, split)
    return analyses


def _add_stored_values(analyses: dict[str, JsonObject], split: Split) -> None:
    """Add inputs and labels from the shards, since a batch may hold only a backbone's output."""
    examples = [
        (name, example)
        for name, analysis in analyses.items()
        for example in (*analysis["mistakes"], *analysis.get("samples", ()))
    ]
    records = dict(records_at(split, {example["position"] for _, example in examples}))
    inputs = {position: _display_inputs(record, split) for position, record in records.items()}
    for name, example in examples:
        output, record = split.features.outputs[name], records[example["position"]]
        truth = output.shown(record[record_key(name)][0])
        is_text = not (truth is None or isinstance(truth, np.ndarray))
        example.setdefault("truth", str(truth) if is_text else None)
        stored = [(f, record[record_key(own)][0]) for own, f in split.features.inputs.items()]
        for key in ("truth", "predicted"):
            if example[key] is not None:
                example[key] = output._shown_with(example[key], stored)[:_MAX_TEXT_LENGTH]
        example["inputs"] = inputs[example["position"]]
    for analysis in analyses.values():
        if analysis["kind"] == "other":  # These were ranked by loss, which right answers have too.
            analysis["mistakes"] = [e for e in analysis["mistakes"] if e["truth"] != e["predicted"]]


def records_at(split: Split, positions: Collection[int]) -> Iterator[tuple[int, _Record]]:
    records = chain.from_iterable(framed_records(path_or_url(file)) for file in split.files)
    for position, record in enumerate(islice(records, max(positions, default=-1) + 1)):
        if position in positions:
            yield position, parse_record(record)


def _display_inputs(record: _Record, split: Split) -> JsonObject:
    shown: JsonObject = {}
    for name, feature in islice(split.features.inputs.items(), _MAX_INPUTS):
        value = _display(feature, record[record_key(name)][0])
        images = sum(isinstance(earlier, dict) for earlier in shown.values())
        if isinstance(value, str) or (value and images < _MAX_IMAGES):
            shown[name] = value
    return shown


def _display(feature: Feature, stored: Stored) -> str | dict[str, str] | None:
    """Return a stored value as text, as an encoded thumbnail, or as None to leave it out."""
    value = feature.shown(stored)
    if not isinstance(value, np.ndarray):
        return None if value is None else str(value)[:_MAX_TEXT_LENGTH]
    return as_thumbnail(value)


def as_thumbnail(pixels: Array, squares: int = 1) -> dict[str, str]:
    """Encode a picture that is as wide as this many `squares`."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    kind = "png" if max(image.size) <= 64 * squares else "jpeg"
    image.thumbnail((_THUMBNAIL_SIDE * squares, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    image.save(content, kind)
    return {"kind": kind, "base64": base64.b64encode(content.getvalue()).decode()}


@dataclass(frozen=True)
class PredictionRows:
    """The examples of a batch that have a label for this output."""

    positions: Array
    ids: list[str]
    targets: Array
    scores: Array
    losses: Array
    weights: Array

    def id(self, row: int) -> str:
        return self.ids[row].replace(Features.id_separator, " ")


class Accumulator:
    """Keeps the first examples of any output, and those with the highest loss."""

    def __init__(self, feature: OutputFeature) -> None:
        self._feature = feature
        self._worst: list[tuple[float, int, JsonObject]] = []
        self._samples: list[JsonObject] = []

    def update(self, rows: PredictionRows) -> None:
        decoded = self._feature.decode(rows.scores)

        def example(row: int) -> JsonObject:
            return {"predicted": str(decoded[row]), "loss": float(rows.losses[row])}

        for row in range(min(_MAX_SAMPLES - len(self._samples), len(rows.ids))):
            self._samples.append(_with_id(rows, row, example(row)))
        self._keep_worst(rows, rows.losses, example)

    def result(self) -> JsonObject:
        return {"kind": "other", "samples": self._samples, "mistakes": self._mistakes}

    @property
    def _mistakes(self) -> list[JsonObject]:
        return [example for *_, example in self._worst]

    def _keep_worst(
        self, rows: PredictionRows, severity: Array, example: Callable[[int], JsonObject]
    ) -> None:
        """Keep the most severe mistakes so far. A severity of 0 is no mistake."""
        threshold = self._worst[-1][0] if len(self._worst) == _MAX_MISTAKES else 0.0
        worse = [row for row in np.argsort(-severity)[:_MAX_MISTAKES] if severity[row] > threshold]
        new = [(severity[r], -rows.positions[r], _with_id(rows, r, example(r))) for r in worse]
        self._worst = heapq.nlargest(_MAX_MISTAKES, [*self._worst, *new])


class ClassAccumulator(Accumulator):
    """Keeps a confusion matrix, calibration bins, curves and the most confident mistakes."""

    def __init__(self, feature: OutputFeature, examples: int) -> None:
        super().__init__(feature)
        self._curve_stride = math.ceil(examples / _MAX_CURVE_ROWS)
        self._curve_rows: list[tuple[Array, Array, Array]] = []
        self._names = [name for name, _ in feature.class_counts()]
        self._confusion: Counter[tuple[int, int]] = Counter()
        self._bins = np.zeros((3, _BINS))

    def update(self, rows: PredictionRows) -> None:
        unseen = len(self._names)
        truth = np.where(rows.targets.any(axis=-1), rows.targets.argmax(axis=-1), unseen)
        predicted, scores = self._feature.predicted_classes(rows.scores), rows.scores.astype(float)
        others = np.exp(scores - np.take_along_axis(scores, predicted[:, None], axis=-1))
        others[np.arange(len(others)), predicted] = 0
        odds_against = others.sum(axis=-1)  # It still ranks where confidence rounds to 1.
        confidence = 1 / (1 + odds_against)
        self._confusion.update(zip(truth.tolist(), predicted.tolist(), strict=True))
        bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
        self._bins += [np.bincount(bins, w, _BINS) for w in (None, confidence, truth == predicted)]
        if len(self._names) <= _MAX_CLASSES_WITH_CURVES:
            kept = rows.positions % self._curve_stride == 0
            self._curve_rows.append((truth[kept], scores[kept], rows.weights[kept]))

        def example(row: int) -> JsonObject:
            known = {"truth": self._names[truth[row]]} if truth[row] != unseen else {}
            guess = {"predicted": self._names[predicted[row]], "class": int(predicted[row])}
            return known | guess | {"confidence": float(confidence[row])}

        self._keep_worst(rows, (truth != predicted) / (odds_against + 1e-300), example)

    def result(self) -> JsonObject:
        return {
            "kind": "classes",
            "names": self._names,
            "trained_on": [count for _, count in self._feature.class_counts()],
            "confusion": [[*pair, count] for pair, count in sorted(self._confusion.items())],
            "calibration": [
                {"examples": int(n), "confidence": confidence / n, "accuracy": right / n}
                for n, confidence, right in self._bins.T.tolist()
                if n
            ],
            "curves": list(self._curves()),
            "mistakes": self._mistakes,
        }

    def _curves(self) -> Iterator[JsonObject]:
        """Yield those of each class against the rest. Of two classes, the second is positive."""
        if not any(len(truth) for truth, *_ in self._curve_rows):
            return
        truth, scores, weights = map(np.concatenate, zip(*self._curve_rows, strict=True))
        for own in [1] if len(self._names) == 2 else range(len(self._names)):
            log_odds = scores[:, own] - np.logaddexp.reduce(np.delete(scores, own, 1), axis=1)
            if curves := class_curves(truth == own, log_odds, weights):
                yield {"class": own, **curves}


class NumberAccumulator(Accumulator):
    """Keeps a sample of predictions, the error at each step and the largest errors."""

    def __init__(self, feature: OutputFeature, examples: int) -> None:
        super().__init__(feature)
        self._examples = examples
        self._points: list[list[object]] = []
        self._sums: Array = np.zeros((2, 1))  # The error and the count at each step.

    def update(self, rows: PredictionRows) -> None:
        truth, predicted = self._feature.numbers(rows.targets, rows.scores) or ((), ())
        is_known, width = ~np.isnan(truth), np.shape(truth)[1]
        errors = np.where(is_known, np.abs(np.subtract(predicted, truth)), 0)
        self._sums = self._sums + np.stack([errors.sum(axis=0), is_known.sum(axis=0)])
        is_sampled = rows.positions % math.ceil(self._examples / _MAX_POINTS) == 0
        for row in np.flatnonzero(is_sampled).tolist():
            place = len(self._points) % width  # The points take turns among the columns.
            if is_known[row, place]:
                self._points.append([rows.id(row), truth[row][place], predicted[row][place]])
        mean_errors = errors.sum(axis=1) / np.maximum(is_known.sum(axis=1), 1)

        def example(row: int) -> JsonObject:
            true, guess = _format_numbers(truth[row]), _format_numbers(predicted[row])
            return {"truth": true, "predicted": guess, "error": float(mean_errors[row])}

        self._keep_worst(rows, mean_errors, example)

    def result(self) -> JsonObject:
        return {"kind": "numbers", "points": self._points, "mistakes": self._mistakes}


class SeriesAccumulator(NumberAccumulator):
    """Also keeps a stretch of forecasts with their bands, and the error of each series."""

    def __init__(self, feature: OutputFeature, examples: int, groups: int) -> None:
        """The first `groups` cells of an id name its series."""
        super().__init__(feature, examples)
        self._groups = groups
        self._stretch: list[list[object]] = []
        self._bands: list[list[float]] = []
        self._by_series: dict[str, Array] = defaultdict(lambda: np.zeros(3))

    def update(self, rows: PredictionRows) -> None:
        super().update(rows)
        truth, predicted = self._feature.numbers(rows.targets, rows.scores) or ((), ())
        count = min(_MAX_SERIES_ROWS - len(self._stretch), len(rows.ids))
        for row in range(count):
            ends = [values[row][place] for place in (0, -1) for values in (truth, predicted)]
            self._stretch.append([rows.id(row), *(None if np.isnan(v) else v for v in ends)])
        quantiles = list(self._feature._by_step(rows.scores[:count]).values())[1:] if count else []
        if len(quantiles) > 1:
            pairs = zip(quantiles[0], quantiles[-1], strict=True)
            self._bands += [[low[0], high[0], low[-1], high[-1]] for low, high in pairs]
        if self._groups:
            terms = np.abs(np.subtract(predicted, truth)), np.abs(truth), ~np.isnan(truth)
            for example, sums in zip(rows.ids, np.nansum(terms, axis=2).T, strict=True):
                name = " ".join(example.split(Features.id_separator)[: self._groups])
                self._by_series[name] += sums

    def result(self) -> JsonObject:
        by_step = (self._sums[0] / np.maximum(self._sums[1], 1)).tolist()
        scored = [
            {"series": name, "mae": errors / count, "wape": errors / size if size else None}
            for name, (errors, size, count) in self._by_series.items()
            if count
        ]
        scored.sort(key=lambda own: -(own["wape"] or 0))
        return super().result() | {
            "kind": "series",
            "stretch": self._stretch,
            "bands": self._bands,
            "error_by_step": by_step,
            "error_by_series": scored[:_MAX_SERIES],
            "series": len(scored),
        }


def _accumulator_for(feature: OutputFeature, split: Split) -> Accumulator:
    examples = split.examples
    if feature.is_series:
        return SeriesAccumulator(feature, examples, len(split.features.notes.get("groups", ())))
    if feature.class_counts():
        return ClassAccumulator(feature, examples)
    is_numeric = type(feature).numbers is not OutputFeature.numbers
    return NumberAccumulator(feature, examples) if is_numeric else Accumulator(feature)


def _with_id(rows: PredictionRows, row: int, example: JsonObject) -> JsonObject:
    """The position in the split is how `analyze_errors` finds the example's inputs."""
    return {"position": int(rows.positions[row]), "id": rows.id(row), **example}


def _format_numbers(numbers: Array) -> str:
    shown = ["-" if np.isnan(number) else f"{number:.6g}" for number in numbers[:12]]
    return " ".join(shown) + (" ..." if len(numbers) > 12 else "")
