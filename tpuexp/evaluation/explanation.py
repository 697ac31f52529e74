"""What a model relies on: permutation importance, and partial dependence on the top columns."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tpuexp.catalog.feature import Features, InputFeature, OutputFeature
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task
from tpuexp.data.records import parse_record
from tpuexp.data.shards import Split, record_key, values_per_example
from tpuexp.evaluation.sample import Part, Sample, Variant
from tpuexp.evaluation.scoring import BatchPredictions, compute_metrics
from tpuexp.typing import JsonObject

_MAX_VALUES = 16_000_000  # in the sample, which limits one of large images
_TIMED_EXAMPLES = 512
_PLOTTED_COLUMNS = 6
_MAX_POINTS = 12
_MAX_LINES = 6
_MAX_TEXT_LENGTH = 200
_UNORDERED, _ORDERED = ("category", "binary"), ("number", "date")


@dataclass(frozen=True)
class Effort:
    """How much is computed. The cost is the number of examples that the model scores."""

    examples: int
    repeats: int = 5
    columns: int = 50
    """Of more columns than this, only those that move the predictions most are shuffled alone."""

    @property
    def screening_examples(self) -> int:
        return min(self.examples, max(self.examples // 64, 8))

    @property
    def dependence_examples(self) -> int:
        return min(self.examples, max(self.examples // 4, 32))

    def cost(self, columns: int) -> int:
        screening = columns * self.screening_examples if columns > self.columns else 0
        shuffles = min(columns, self.columns + 1) * self.repeats
        points = min(columns, _PLOTTED_COLUMNS) * _MAX_POINTS
        return screening + (1 + shuffles) * self.examples + points * self.dependence_examples


_QUICK_EFFORTS = (
    *(Effort(examples, 3) for examples in (2000, 1000, 500, 250)),
    Effort(125, 3, columns=25),
    Effort(125, 2, columns=10),
)


def explain(parts: Sequence[Part], split: Split, metric: str, examples: int) -> JsonObject:
    """Return the explanation as `explanation.json` holds it. It is the same every time."""
    sample = _sample(parts, examples)
    effort = Effort(len(sample))
    with Task("Explaining", effort.cost(len(sample.columns)), "predictions") as task:
        return _Explainer(sample, split, metric, effort, task).explain()


def explain_within(
    parts: Sequence[Part], split: Split, metric: str, cpu_seconds: float
) -> JsonObject | None:
    """Explain on as many examples as the time allows, or return None if that is too few."""
    started = time.process_time()
    sample = _sample(parts, _QUICK_EFFORTS[0].examples)
    rows = np.resize(np.arange(len(sample)), _TIMED_EXAMPLES)
    list(sample.predict([Variant(rows[:1], rows[:1])]))  # which may trace the model
    ready = time.process_time()
    list(sample.predict([Variant(rows, rows)]))
    now = time.process_time()
    cost_of_one = (now - ready) / len(rows)
    left = max(cpu_seconds - (now - started), cpu_seconds / 2)
    for largest in _QUICK_EFFORTS:
        effort = replace(largest, examples=min(largest.examples, len(sample)))
        if effort.cost(len(sample.columns)) * cost_of_one <= left:
            with Task("Explaining") as task, suppress(_UndefinedMetric):
                return _Explainer(sample, split, metric, effort, task).explain()
    return None


def has_columns(features: Features) -> bool:
    """Whether the inputs are those of a table, and not just one image or text."""
    return len(features.by_column().inputs) > 1 or any(map(_is_plotted, features.inputs.values()))


class _UndefinedMetric(UserError):
    """The labels of the sample are missing, or all alike."""


def _sample(parts: Sequence[Part], examples: int) -> Sample:
    fitting = max(_MAX_VALUES // values_per_example(parts[0].split.features), 32)
    return Sample(parts, min(examples, fitting), np.random.default_rng(0))


class _Explainer:
    def __init__(
        self, sample: Sample, split: Split, metric: str, effort: Effort, task: Task
    ) -> None:
        self._sample, self._split, self._metric = sample, split, metric
        self._effort, self._task = effort, task
        self._rows = np.arange(effort.examples)
        self._random = np.random.default_rng(1)
        outputs = sample.features.outputs
        self._output = next((n for n in outputs if metric.startswith(f"{n}/")), next(iter(outputs)))
        (self._unchanged,) = self._predict([Variant(self._rows, self._rows)])
        self._score = self._metric_of(self._unchanged)

    def explain(self) -> JsonObject:
        alone, shares = self._screen()
        # Every column gets the same shuffles, so that chance does not tell two columns apart.
        shuffles = [self._random.permutation(self._rows) for _ in range(self._effort.repeats)]
        groups = [[name] for name in alone] + ([list(shares)] if shares else [])
        variants = (Variant(self._rows, donors, group) for group in groups for donors in shuffles)
        scores = np.reshape(list(map(self._metric_of, self._predict(variants))), (len(groups), -1))
        is_maximized = self._sample.features.directions()[self._metric] == "maximize"
        by_group = self._score - scores if is_maximized else scores - self._score
        drops = dict(zip(alone, by_group, strict=False))
        drops |= {name: share * by_group[-1] for name, share in shares.items()}
        ranked = sorted(drops, key=lambda name: -drops[name].mean())
        return {
            "importance": {name: float(drops[name].mean()) for name in ranked},
            "std": {name: float(drops[name].std(ddof=1)) for name in ranked},
            "estimated": list(shares),
            "metric": self._metric,
            "value": self._score,
            "examples": self._effort.examples,
            "repeats": self._effort.repeats,
            "dependence": self._dependence([name for name in ranked if name not in shares]),
        }

    def _screen(self) -> tuple[list[str], dict[str, float]]:
        """Return the columns to shuffle alone, and each other one's share in what those do.

        How far a column moves the scores shows in a few examples, long before a metric would.
        """
        columns, effort = self._sample.columns, self._effort
        if len(columns) <= effort.columns:
            return columns, {}
        rows = self._rows[: effort.screening_examples]
        before = self._unchanged.scores[self._output][rows].astype(np.float64)
        variants = (Variant(rows, self._rows[::-1][rows], [name]) for name in columns)
        moved = {
            name: float(np.square(after.scores[self._output] - before).mean())
            for name, after in zip(columns, self._predict(variants), strict=True)
        }
        ranked = sorted(columns, key=lambda name: -moved[name])
        others = ranked[effort.columns :]
        total = sum(moved[name] for name in others) or 1.0
        return ranked[: effort.columns], {name: moved[name] / total for name in others}

    def _dependence(self, ranked: Sequence[str]) -> JsonObject:
        """Give every example one value in a column, and average the predictions."""
        features, rows = self._sample.features, self._rows[: self._effort.dependence_examples]
        output = features.outputs[self._output]
        names = [name for name in ranked if _is_plotted(features.inputs[name])][:_PLOTTED_COLUMNS]
        if not (names and _mean_prediction(output, self._output, self._unchanged)):
            return {}
        shown: dict[str, list[str]] = {name: [] for name in names}
        for record in map(parse_record, self._sample.records(min(len(self._rows), 500))):
            for name, values in shown.items():
                values.append(str(features.inputs[name].shown(record[record_key(name)][0]) or ""))
        curves = {}
        for name, values in shown.items():
            feature = features.inputs[name]
            grid = _grid(feature, values)
            variants = (Variant(rows, np.full_like(rows, values.index(v)), [name]) for v in grid)
            means = [_mean_prediction(output, self._output, p) for p in self._predict(variants)]
            lines = {key: [mean[key] for mean in means] for key in means[0]}
            moving = sorted(lines, key=lambda key: -np.ptp(lines[key]))[:_MAX_LINES]
            curves[name] = {
                "type": feature.base_type,
                "values": [_as_json(feature, value) for value in grid],
                "predictions": {key: line for key, line in lines.items() if key in moving},
            }
        return curves

    def _predict(self, variants: Iterable[Variant]) -> Iterator[BatchPredictions]:
        for predictions in self._sample.predict(variants):
            self._task.advance(len(predictions.ids))
            yield predictions

    def _metric_of(self, predictions: BatchPredictions) -> float:
        outputs = self._sample.features.outputs
        counts = True if predictions.weights is None else predictions.weights > 0
        has_labels = any((predictions.has_label(name) & counts).any() for name in outputs)
        metrics = compute_metrics([predictions], self._split) if has_labels else {}
        if not np.isfinite(metrics.get(self._metric, np.nan)):
            raise _UndefinedMetric(
                f"{self._metric} is undefined on these {len(self._rows):,} examples.",
                "It needs labels that differ. Give more data, or raise --examples.",
            )
        return metrics[self._metric]


def _is_plotted(feature: InputFeature) -> bool:
    return feature.is_one_of((*_UNORDERED, *_ORDERED))


def _grid(feature: InputFeature, values: Sequence[str]) -> list[str]:
    """Return the commonest categories, or else values at even quantiles. A missing one is ""."""
    if feature.is_one_of(_UNORDERED):
        return [value for value, _ in Counter(values).most_common(_MAX_POINTS)]
    known = sorted(filter(None, values), key=float if feature.base_type == "number" else str)
    grid = list(dict.fromkeys(known))
    if len(grid) > _MAX_POINTS:
        # A column that is mostly zeros has few quantiles, so half are of its distinct values.
        levels = np.linspace(0.02, 0.98, _MAX_POINTS)
        chosen = {known[int(level * len(known))] for level in levels[::2]}
        chosen |= {grid[int(level * len(grid))] for level in levels[1::2]}
        grid = [value for value in grid if value in chosen]
    return grid + ([""] if "" in values else [])


def _as_json(feature: InputFeature, value: str) -> str | float | None:
    if not value:
        return None
    return float(value) if feature.base_type == "number" else value[:_MAX_TEXT_LENGTH]


def _mean_prediction(
    output: OutputFeature, name: str, predictions: BatchPredictions
) -> dict[str, float]:
    """Return the mean of a number, or the mean probability of each class."""
    scores = predictions.scores[name]
    if numbers := output.numbers(predictions.targets[name], scores):
        return {name: float(np.mean(numbers[1]))}
    means = {key: float(np.mean(column)) for key, column in output.probabilities(scores).items()}
    # Of two classes, the second is the positive one, and the first only mirrors it.
    return dict(list(means.items())[1:]) if len(output.class_counts()) == 2 else means
