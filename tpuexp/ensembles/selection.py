"""Greedy ensemble selection, after Caruana, Niculescu-Mizil, Crew and Ksikes (2004)."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tpuexp.typing import Array

Predictions = Mapping[str, Array]
Cost = Callable[[Predictions], tuple[float, ...]]
"""How bad some predictions are. Later numbers break ties."""

_STEPS = 25


def greedy_weights(candidates: Sequence[Predictions], cost: Cost) -> list[float]:
    """Return each candidate's weight. They add up to 1, and cost no more than the best one alone.

    Each step adds the candidate that improves the mean most, even if it is a member already.
    """
    counts, total = np.zeros(len(candidates)), dict.fromkeys(candidates[0], np.zeros(()))
    steps: list[tuple[tuple[float, ...], list[float]]] = []
    for size in range(1, _STEPS + 1 if len(candidates) > 1 else 2):
        costs = [
            cost({name: (total[name] + own[name]) / size for name in total}) for own in candidates
        ]
        # A tie goes to a member, since each further model takes time to run.
        chosen = min(range(len(candidates)), key=lambda n: (costs[n], -counts[n]))
        counts[chosen] += 1
        total = {name: total[name] + candidates[chosen][name] for name in total}
        steps.append((costs[chosen], (counts / size).tolist()))
    return min(steps, key=lambda step: step[0])[1]
