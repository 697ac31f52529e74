from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from tpuexp import ConfigError, Graph, InputFeature, Names, UserError, register

from ..vocabulary import (
    Counts,
    grouped,
    listed,
    looked_up,
    natural_order,
    plain,
    truth,
    two_positions,
)
from .category import Category, Counted, Metrics


@register("binary")
class BinaryInput(Counted, InputFeature):
    """One of two values, given to the model as -1 or 1. A blank or any other value is 0."""

    raw_type = "text"
    fitted_keys = ("values",)

    values: list[str] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)

    def describe(self) -> str:
        return " or ".join(self.values)

    def fit(self, summary: Counts) -> Self:
        return replace(self, values=list(_sides(summary)))

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        sides = two_positions(*self.values) if len(self.values) == 2 else {}
        signs = {value: 2 * side - 1 for value, side in sides.items()}
        return tf.cast(looked_up(stored, signs, default=0), tf.float32)[:, None]

    def parse_raw(self, raw: Any) -> Any:
        return self.parse(raw)

    def explain(self) -> str:
        return "[-1] for the first of `values`, [1] for the second, and [0] for anything else."

    def encode(self, value: Any, graph: Graph) -> Any:
        return value


@register("binary")
class Binary(Category):
    """One of two classes, of which one is the positive."""

    metrics: ClassVar[Metrics] = dict.fromkeys(
        ("auc", "accuracy", "f1", "precision", "recall", "macro_f1"), "maximize"
    )

    positive: Annotated[str, Names()] | bool | None = None
    """By default the one that means true, or else the rarer."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return two_positions(*map(str, self.classes))

    def describe(self) -> str:
        return f"{self.classes[0]} or {self.classes[1]} (the positive class)"

    def classes_of(self, counts: Counts) -> list[str]:
        sides = _sides(counts)
        classes = list(sides)
        if len(classes) < 2:
            raise UserError(f"every training example has the class {classes[0]}.")
        if self.positive is not None:
            position = two_positions(*classes).get(str(self.positive))
            if position is None:
                raise ConfigError.unknown("positive class", str(self.positive), classes)
            return classes if position else classes[::-1]
        is_truth = {truth(value) for value in classes} == {False, True}
        return classes if is_truth else sorted(classes, key=lambda value: -sides[value])


def _sides(counts: Counts) -> Counts:
    """At most two values with their counts, false before true."""
    counts = {value: count for value, count in counts.items() if value}
    if {truth(value) for value in counts} == {False, True}:
        return dict(sorted(grouped(counts, truth).items(), key=lambda pair: truth(pair[0]) is True))
    sides = grouped(counts, plain)
    if len(sides) > 2:
        sides = grouped(sides, str.casefold)
    if len(sides) > 2:
        raise UserError(
            f"it is binary, but has {listed(list(sides), 'value')}.", "Give it the type category."
        )
    return {value: sides[value] for value in sorted(sides, key=natural_order)}
