"""Scores for each class, from the counts of a confusion matrix."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

UNSEEN = "(not in training)"


@dataclass(frozen=True)
class ClassRow:
    name: str
    trained_on: int
    examples: int
    predicted: int
    right: int

    @property
    def precision(self) -> float:
        return self.right / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.examples, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.examples + self.predicted, 1)


def class_rows(found: dict[str, Any]) -> list[ClassRow]:
    """In the order of the matrix. The last stands for all that training never saw."""
    examples, predicted, right = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in found["confusion"]:
        examples[truth] += count
        predicted[guess] += count
        right[truth] += count * (truth == guess)
    classes = enumerate(zip([*found["names"], UNSEEN], [*found["trained_on"], 0], strict=True))
    return [ClassRow(name, n, examples[i], predicted[i], right[i]) for i, (name, n) in classes]


def confused_pairs(found: dict[str, Any]) -> list[tuple[ClassRow, ClassRow, int]]:
    """The truth, what it was taken for, and how often; the commonest first."""
    rows = class_rows(found)
    pairs = [(rows[t], rows[guess], count) for t, guess, count in found["confusion"] if t != guess]
    return sorted(pairs, key=lambda pair: (-pair[2], pair[0].examples))
