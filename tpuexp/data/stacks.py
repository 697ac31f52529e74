"""In a wide table, the columns of one type travel in a batch as one tensor, called a stack.

TensorFlow takes milliseconds to trace and optimize each op, and each column would need several.
A stack has the examples on its first axis and the columns on its second.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.typing import Inputs, Tensor

MIN_STACKED = 32


def stacks_of(features: Mapping[str, InputFeature]) -> dict[str, list[str]]:
    """Return the names in each stack, under the key that it has among a batch's inputs."""
    alike = defaultdict(list)
    for name, feature in features.items():
        if type(feature).parse_all.__func__ is not InputFeature.parse_all.__func__:  # type: ignore[attr-defined]
            alike[type(feature), feature.shape].append(name)
    wide = [names for names in alike.values() if len(names) >= MIN_STACKED]
    return {f"{Features.id_separator}stack{number}": names for number, names in enumerate(wide)}


def unstacked(
    inputs: Inputs,
    features: Mapping[str, InputFeature],
    columns_of: Callable[[Tensor], Sequence[Tensor]],
) -> Inputs:
    """Return a batch's inputs with each under its own name. `columns_of` splits a stack."""
    by_name = dict(inputs)
    for key, names in stacks_of(features).items():
        if key in by_name:
            by_name.update(zip(names, columns_of(by_name.pop(key)), strict=True))
    return by_name
