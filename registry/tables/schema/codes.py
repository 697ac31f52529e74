"""Tells whole numbers that are codes, such as those of departments, from quantities."""

import numpy as np

from tpuexp.typing import Array

_MIN_DISTINCT = 50
_LONGEST = 10**7  # Dates and times that are written as numbers have more digits.
_MIN_REPEATS = 5
_MIN_SHARE_IN_SPIKES = 1 / 3
_MIN_BUNCHING = 6.0  # Measured quantities have 2 to 4.


def are_issued_codes(numbers: Array) -> bool:
    """Tell whether the values repeat by themselves, and lie in runs with wide gaps between.

    A count is about as common as its neighbours, and a price repeats only if it is round. A town's
    population repeats in each of its rows, but such values are spread smoothly over their scale.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) < _MIN_DISTINCT or values[-1] >= _LONGEST:
        return False
    pairs = np.diff(values) == 1
    neighbours = np.append(counts[1:] * pairs, 0) + np.insert(counts[:-1] * pairs, 0, 0)
    is_round = (values % 5 == 0) | (values % 10 == 9)
    is_spike = (counts >= _MIN_REPEATS) & (counts > 2 * neighbours) & ~is_round
    gaps = np.diff(np.log(values[values > 0]))
    is_bunched = gaps.mean() >= _MIN_BUNCHING * np.median(gaps)
    return bool(is_bunched and counts[is_spike].sum() >= _MIN_SHARE_IN_SPIKES * len(numbers))
