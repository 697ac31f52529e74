"""Advice on a run or a study, with overrides to paste. A healthy run gets none."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpuexp.catalog.names import escaped
from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import assign
from tpuexp.core.errors import UserError, some
from tpuexp.report.formatting import format_number, format_param
from tpuexp.report.views import ClassScores, RunView, StudyView, class_scores
from tpuexp.search.space import Choices, Interval
from tpuexp.typing import JsonObject

_MIN_TRIALS = 6  # fewer say nothing about where in an interval the best values lie


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str
    overrides: tuple[str, ...]


class _Curve(NamedTuple):
    rows: list[JsonObject]
    best_epoch: int | None


def advice_for_run(run: RunView) -> list[Advice]:
    if run.result.status != "complete" or run.result.members:  # an ensemble takes no overrides
        return []
    found = [_duplicates(run)]
    if run.history:  # a learner has no epochs to judge, and no use for their hparams
        found.append(_starved_input(run))
    if not run.result.trained_on_validation:
        found += [_in_most_folds(run, r) for r in (_overfitting, _underfitting, _still_improving)]
        found.append(_rare_classes(run))
    return list(filter(None, found))


def _in_most_folds(run: RunView, rule: Callable[[RunView, _Curve], Advice | None]) -> Advice | None:
    """Judge the last stage of each fold's curve. A run without folds has one."""
    found = []
    for history, best_epoch in zip(run.histories, run.best_epochs, strict=True):
        rows = [row for row in history if row.get("stage") == history[-1].get("stage")]
        if advice := rule(run, _Curve(rows, best_epoch)):
            found.append(advice)
    return found[0] if 2 * len(found) > len(run.histories) else None


def _overfitting(run: RunView, curve: _Curve) -> Advice | None:
    rows = curve.rows
    losses = [row["validation"]["loss"] for row in rows]
    lowest = losses.index(min(losses))
    # Label smoothing makes a model less sure, which alone adds about that much to the loss.
    least_rise = 0.03 + run.hparams.label_smoothing
    # The lower of the last two, so that one noisy epoch does not count as a trend.
    risen = min(losses[-2:]) > max(1.1 * losses[lowest], losses[lowest] + least_rise)
    if not (risen and rows[-1]["train"]["loss"] < rows[lowest]["train"]["loss"]):
        return None
    decay = max(run.hparams.weight_decay, 1e-3)
    max_decay = max(10 * decay, 2) if run.hparams.optimizer == "adamw" else 30 * decay
    dropout = min(run.hparams.dropout, 0.5)
    return Advice(
        "Overfitting",
        f"The validation loss rose from {format_number(losses[lowest])} at epoch "
        f"{rows[lowest]['epoch']} to {format_number(losses[-1])}, while the training loss fell. "
        "Search for more regularisation:",
        (
            f"hparams.dropout=interval({dropout:.2g}, {max(dropout + 0.2, 0.6):.2g})",
            f"hparams.weight_decay=tag(log, interval({decay:.2g}, {max_decay:.2g}))",
            "-m",
        ),
    )


def _underfitting(run: RunView, curve: _Curve) -> Advice | None:
    """Detect a model that barely beats a constant prediction, even on its training data."""
    rows = curve.rows
    validation = min((row["validation"] for row in rows), key=lambda scores: scores["loss"])
    if len(run.error_analysis) != 1:
        return None
    (analysis,) = run.error_analysis.values()
    if analysis["kind"] == "classes":
        shares = [count / sum(analysis["trained_on"]) for count in analysis["trained_on"] if count]
        entropy = -sum(s * math.log(s) for s in shares)  # the loss of a constant prediction
        explained = 1 - validation["loss"] / (entropy or math.inf)
    elif len(run.history) > 2:
        first_loss = run.history[0]["train"]["loss"] or 1
        explained = validation.get("r2", 1 - validation["loss"] / first_loss)
    else:
        explained = validation.get("r2", 1)
    if explained >= 0.1 or rows[-1]["train"]["loss"] < 0.85 * validation["loss"]:
        return None
    hparams, model = run.hparams, run.config["model"]
    low, high = min(hparams.learning_rate / 10, 1e-4), max(hparams.learning_rate, 0.03)
    rates = f"hparams.learning_rate=tag(log, interval({low:.2g}, {high:.2g}))"
    larger, remedy = [], "Search"
    if hparams.unfreeze == 0:
        larger, remedy = ["hparams.unfreeze=top"], "Train the top blocks too, and search"
    elif isinstance(model.get("width"), int):
        larger, remedy = [f"model.width={2 * model['width']}"], "Widen the model, and search"
    elif model["name"] == "linear":
        larger, remedy = ["model=mlp"], "Add hidden layers, and search"
    return Advice(
        "Underfitting",
        "The model is little better than a constant prediction, even on its training data: its "
        f"loss is only {max(explained, 0):.0%} lower. {remedy} the learning rate:",
        (*larger, rates, "-m"),
    )


def _still_improving(run: RunView, curve: _Curve) -> Advice | None:
    rows, hparams = curve.rows, run.hparams
    if len(rows) < max(hparams.total_epochs, 2) or curve.best_epoch != rows[-1]["epoch"]:
        return None
    span = max(len(rows) // 5, 1)
    before = min(row["validation"]["loss"] for row in rows[:-span])
    after = rows[-1]["validation"]["loss"]
    if before - after < max(0.04 * before, 0.01):
        return None
    return Advice(
        "Still improving",
        f"The last epoch was the best, and the validation loss was still falling, from "
        f"{format_number(before)} to {format_number(after)}. Train for longer:",
        (f"hparams.epochs={2 * hparams.total_epochs}",),
    )


def _starved_input(run: RunView) -> Advice | None:
    waited, computed = (run.result.time.get(phase, 0.0) for phase in ("input", "computing"))
    # A waiting CPU is busy preparing the input, so it may wait longer than an accelerator.
    share = 0.5 if "cpu" in run.result.device.lower() else 0.2
    if waited < max(2.0, share * (waited + computed)):
        return None
    hparams = run.hparams
    costly = [key for key in ("crop", "rotation", "color") if getattr(hparams.augment, key)]
    if "CPU" not in run.result.device:  # JAX and accelerators augment in the step
        costly = []
    remedy, overrides = "", []
    if costly and hparams.unfreeze != "all" and not (hparams.fixed_views or hparams.augment.mixes):
        remedy, overrides = "cache a fixed number of views", ["hparams.augment.views=4"]
    elif costly:
        remedy = "augment less, which may cost accuracy"
        overrides = [f"hparams.augment.{key}=0" for key in costly]
    elif (larger := 4 * hparams.examples_per_step) <= run.result.examples["train"]:
        remedy, overrides = "read larger batches", [f"hparams.batch_size={larger}"]
    remedies = f", keep the cache on a local disk, or {remedy}:"
    return Advice(
        "Starved input",
        f"The device waited for batches {waited / (waited + computed):.0%} of the training "
        "time. Give it more CPU cores"
        + (remedies if remedy else ", or keep the cache on a local disk."),
        tuple(overrides),
    )


def _rare_classes(run: RunView) -> Advice | None:
    def recall(rows: list[ClassScores]) -> float:
        return sum(row.correct for row in rows) / max(sum(row.examples for row in rows), 1)

    for output, analysis in run.error_analysis.items():
        feature = run.data["features"]["outputs"][output]
        is_handled = run.hparams.class_weights != "none" or "threshold" in feature
        if analysis["kind"] != "classes" or is_handled:
            continue
        rows = [row for row in class_scores(analysis) if row.trained_on]
        rows.sort(key=lambda row: row.trained_on)
        mean = sum(row.trained_on for row in rows) / len(rows)
        rare = [row for row in rows if row.trained_on < mean / 4]
        if any(row.examples for row in rare) and recall(rare) < recall(rows[len(rare) :]) - 0.15:
            names = some([f"{row.name[:30]} ({row.trained_on})" for row in rare], 3)
            if feature["name"] == "binary":
                key = f"problem.features.{escaped(output)}.threshold"
                remedy, override = "Choose a threshold", f"{key}=macro_f1"
            else:  # fully balanced weights cost more in precision than they gain in recall
                remedy, override = "Weight them more", "hparams.class_weights=sqrt_balanced"
            return Advice(
                "Rare classes",
                f"Training has few examples of {names}. Recall is {recall(rare):.0%} for those, "
                f"and {recall(rows[len(rare) :]):.0%} for the others. {remedy}, which raises "
                "macro-F1 at some cost in accuracy:",
                (override,),
            )
    return None


def _duplicates(run: RunView) -> Advice | None:
    leaks = [
        f"{counts['in_train']:,} of {counts['compared']:,} {split} examples"
        for split, counts in run.data.get("duplicates", {}).items()
        # Rows of a few categories repeat naturally, but then they do within a split too.
        if counts["in_train"] > 0.01 * counts["compared"]
        and counts["distinct"] >= 0.8 * counts["compared"]
    ]
    if not leaks:
        return None
    return Advice(
        "Duplicates across splits",
        f"{' and '.join(leaks)} have the same inputs as a training example, which inflates the "
        "scores. Drop those from training:",
        ("problem.drop_duplicates=true",),
    )


def advice_for_study(study: StudyView) -> list[Advice]:
    """Suggest wider ranges, and add the best run's advice on keys that were not swept."""
    found = []
    if edges := list(_edges(study)):
        # Sweeps on a command line replace the default space, so the other keys are repeated.
        space = {k: d for k, d in study.space.items() if all(k in t.params for t in study.ranked)}
        space |= {key: wider for key, _, wider in edges}
        texts = " ".join(text for _, text, _ in edges)
        overrides = tuple(f"{key}={domain}" for key, domain in space.items())
        found.append(Advice("At the edge", f"{texts} Search a wider range:", overrides))
    best = study.best_run
    for advice in advice_for_run(best) if best else []:
        keys = {word.partition("=")[0] for word in advice.overrides if word != "-m"}
        # Advice on one model's recipe would override those of all a portfolio's models.
        is_about_recipe = advice.topic not in ("Rare classes", "Duplicates across splits")
        if not (keys <= study.space.keys() or (study.is_portfolio and is_about_recipe)):
            found.append(advice)
    return found


def relative_position(value: Any, domain: Interval | Choices) -> float:
    """Return where a value lies in its domain, from 0 to 1, on the domain's own scale."""
    if isinstance(domain, Choices):
        values = ordered_values(domain)
        return values.index(value) / (len(values) - 1) if len(values) > 1 else 0.5
    low, high = domain.low, domain.high
    if domain.scale == "linear":
        return float((value - low) / (high - low))
    if domain.scale == "log":
        return math.log(value / low) / math.log(high / low)
    return 1 - math.log((low + high - value) / low) / math.log(high / low)


def ordered_values(domain: Choices) -> list[Any]:
    return sorted(domain.values) if _are_numbers(domain) else list(domain.values)


def _edges(study: StudyView) -> Iterator[tuple[str, str, Interval | Choices]]:
    """Yield each key whose best value is at an end, with a message and a wider domain."""
    for key, domain in study.space.items():
        ranked = [trial for trial in study.ranked if key in trial.params]
        is_grid = isinstance(domain, Choices)
        if isinstance(domain, Choices) and not (_are_numbers(domain) and len(domain.values) > 2):
            continue
        if len(ranked) < (3 if is_grid else _MIN_TRIALS) or ranked[0] is not study.ranked[0]:
            continue
        positions = [relative_position(trial.params[key], domain) for trial in ranked]
        is_high = positions[0] > 0.5
        end_position = 1 if is_high else 0
        distances = [abs(end_position - position) for position in positions]
        # With several keys, one trial is often near an end by chance, so the top three must be.
        is_trend = is_grid or max(distances[:3]) <= 0.25
        scores = [trial.measures[study.metric] for trial in ranked]
        is_tied = any(s == scores[0] for s, d in zip(scores, distances, strict=True) if d > 0.25)
        if distances[0] <= 0.07 and is_trend and not is_tied:
            best, end = format_param(ranked[0].params[key]), "upper" if is_high else "lower"
            if wider := _widened(study, key, domain, is_high=is_high):
                yield key, f"The best {key}, {best}, lies at the {end} end of its range.", wider


def _widened(
    study: StudyView, key: str, domain: Interval | Choices, *, is_high: bool
) -> Interval | Choices | None:
    """Extend the domain past one end, or return None if no value beyond it is valid."""
    values = ordered_values(domain) if isinstance(domain, Choices) else [domain.low, domain.high]
    end, inner = (values[-1], values[-2]) if is_high else values[:2]
    if isinstance(domain, Choices):
        candidates = [2 * end - inner]
        if end > 0 and inner > 0 and domain.step is None:  # prefer to continue by the same ratio
            candidates.insert(0, end * end / inner)
    elif domain.scale == "linear":
        candidates = [end + (end - inner) / part for part in (2, 4, 10)]
        if end > 0 and not is_high:
            candidates.append(0)
    else:
        candidates = [end * factor if is_high else end / factor for factor in (10, 2)]
    for candidate in candidates:
        beyond = round(candidate) if isinstance(end, int) else float(f"{candidate:.3g}")
        if beyond != end and _is_allowed(study, key, beyond):
            if isinstance(domain, Choices):
                return Choices(tuple(sorted((inner, end, beyond))))
            return Interval(min(inner, beyond), max(inner, beyond), domain.scale)
    return None


def _is_allowed(study: StudyView, key: str, value: float) -> bool:
    config = study.folder.read_config()
    assign(config, key, value)
    try:
        Experiment.from_config(config)
    except UserError:
        return False
    return True


def _are_numbers(domain: Choices) -> bool:
    return all(type(value) in (int, float) for value in domain.values)
