"""The columns of a prediction file, for `predict` and for a run's out-of-fold predictions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tpuexp.catalog.feature import Features
from tpuexp.typing import Array

Columns = dict[str, Sequence[object]]


def prediction_columns(
    features: Features,
    ids: Sequence[str],
    scores: Mapping[str, Array],
    *,
    probabilities: bool,
    decode: Callable[[str, Array], Sequence[object]] | None = None,
) -> Columns:
    """`decode` takes an output's name and scores, in place of that output's own `decode`."""
    names = features.id_columns
    cells = [example.split(Features.id_separator, len(names) - 1) for example in ids]
    columns: Columns = {name: [row[place] for row in cells] for place, name in enumerate(names)}
    for name, output in features.outputs.items():
        columns[name] = decode(name, scores[name]) if decode else output.decode(scores[name])
    if probabilities:
        for name, output in features.outputs.items():
            extra = output.probabilities(scores[name])
            columns |= {features.metric_name(name, column): p for column, p in extra.items()}
    return columns


def as_rows(batches: Iterable[Columns]) -> Iterator[Sequence[object]]:
    """Yield the names of the columns, and then a row for each example."""
    for number, columns in enumerate(batches):
        if number == 0:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)
