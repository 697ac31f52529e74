"""The columns of a prediction file, for `predict` and for a run's out-of-fold predictions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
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
    if any(output.is_series for output in features.outputs.values()):
        ids = [example.partition(Features.step_separator)[0] for example in ids]
    columns = _id_columns(features, ids)
    for name, output in features.outputs.items():
        columns[name] = decode(name, scores[name]) if decode else output.decode(scores[name])
        for suffix, rows in output._by_step(scores[name]).items():
            if suffix:  # a quantile, written as the output itself is
                columns[name + suffix] = [_as_cell(row, is_typed=bool(decode)) for row in rows]
    if probabilities:
        for name, output in features.outputs.items():
            extra = output.probabilities(scores[name])
            columns |= {features.metric_name(name, column): p for column, p in extra.items()}
    return columns


def long_columns(features: Features, ids: Sequence[str], scores: Mapping[str, Array]) -> Columns:
    """Return a forecast with a row for each series and time."""
    if not all(output.is_series for output in features.outputs.values()):
        raise UserError("The long format is for problem=forecast.")
    steps = [step for example in ids for step in example.split(Features.step_separator)]
    columns = _id_columns(features, steps)
    for name, output in features.outputs.items():
        for suffix, rows in output._by_step(scores[name]).items():
            columns[name + suffix] = values = [value for row in rows for value in row]
            if len(values) != len(steps):
                raise UserError(
                    "The long format needs the time of each step, which these examples lack.",
                    "Give DATA to forecast from its end, or train with problem.backtests.",
                )
    return columns


def _id_columns(features: Features, ids: Sequence[str]) -> Columns:
    names = features.id_columns
    cells = [example.split(Features.id_separator, len(names) - 1) for example in ids]
    return {name: [row[place] for row in cells] for place, name in enumerate(names)}


def _as_cell(steps: Sequence[float], *, is_typed: bool) -> object:
    if len(steps) == 1:
        return steps[0]
    return steps if is_typed else " ".join(map(str, steps))


def as_rows(batches: Iterable[Columns]) -> Iterator[Sequence[object]]:
    """Yield the names of the columns, and then a row for each example."""
    for number, columns in enumerate(batches):
        if number == 0:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)
