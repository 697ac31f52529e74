"""Decides which runs' scores compare, ranks those, and finds the keys in which runs differ."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tpuexp.catalog.feature import Direction
from tpuexp.core.errors import UserError
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.summary import Summary

_SHOWN_ALREADY = (
    *("problem.name", "problem.path", "problem.dataset", "problem.metric", "model.name"),
    "problem.train_on_validation",
)
_OF_LITTLE_INTEREST = (
    *("problem.id", "problem.data_rules", "trackers"),
    *("hparams.default_search", "hparams.accelerator_search"),
)
_DEFINED_BY_THE_LOSS = ("loss", "pinball")


@dataclass(frozen=True)
class Ranking:
    """Runs that were scored by the same metric on the same examples, best first."""

    name: str
    direction: Direction
    runs: list[Summary]

    @cached_property
    def ranks(self) -> dict[Path, int]:
        """Counted from 1. Equal scores share a rank."""
        costs = [_cost(run, self.direction) for run in self.runs]
        return {run.path: bisect_left(costs, _cost(run, self.direction)) + 1 for run in self.runs}


def rankings(runs: Sequence[Summary]) -> list[Ranking]:
    """Group the finished scores that compare. The newest group comes first, and lone runs last."""
    scored = sorted(filter(_is_rankable, runs), key=lambda run: run.date, reverse=True)
    groups = defaultdict(list)
    for run, examples in zip(scored, _scored_examples(scored), strict=True):
        folds = run.config.get("problem.folds")
        groups[repr((examples, folds, run.metric, _metric_settings(run)))].append(run)
    found: list[Ranking] = []
    directions: dict[str, Direction | None] = {}  # building the features to ask them is slow
    for group in sorted(groups.values(), key=lambda group: len(group) == 1):
        metric = repr((group[0].metric, [output["name"] for output in group[0].outputs.values()]))
        if not directions.get(metric):
            directions[metric] = next(filter(None, map(_direction, group)), None)
        if direction := directions[metric]:
            group.sort(key=lambda run: _cost(run, direction))
            found.append(Ranking(_letters(len(found)), direction, group))
    return found


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """Return the keys with several values. Those that vary for one model and data set come first.

    Only there is it a difference that a run lacks a key, since one model lacks those of another.
    """
    by_model, by_data = defaultdict(list), defaultdict(list)
    for run in runs:
        by_model[run.data, run.model, str(run.config.get("problem.data_rules"))].append(run)
        by_data[run.data].append(run)
    varying = _varying(runs)
    found: list[str] = []
    for peers in by_model.values():
        found += [*_varying_among(peers, varying), *_optional(peers)]
    for peers in by_data.values():
        found += _varying_among(peers, varying)
    shown = (key for key in dict.fromkeys(found + varying) if key not in _SHOWN_ALREADY)
    return sorted(shown, key=lambda key: key in _OF_LITTLE_INTEREST)


def _varying(runs: Iterable[Summary]) -> list[str]:
    first: dict[str, object] = {}
    varying = {
        key
        for run in runs
        for key, value in run.config.items()
        if first.setdefault(key, value) != value
    }
    return [key for key in first if key in varying]


def _varying_among(runs: Sequence[Summary], keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        values = [run.config[key] for run in runs if key in run.config]
        if any(value != values[0] for value in values):
            yield key


def _optional(runs: Sequence[Summary]) -> list[str]:
    """Return the keys that only some of the runs set, such as a feature's encoder."""
    common = set(runs[0].config).intersection(*(run.config for run in runs))
    return [
        key
        for run in runs
        for key, value in run.config.items()
        # A run lacks a column's type if it left the column out, which other keys show.
        if key not in common and value not in (None, {}, []) and not key.endswith(".type")
    ]


def _scored_examples(runs: Sequence[Summary]) -> list[str]:
    """Return a name for the examples that each run was scored on.

    Equal shards show that they are the same, even if the file was copied. So do equal held-out
    keys, even if the inputs differ. A run that has one of each joins two such groups.
    """
    same_as: dict[str, str] = {}

    def root(name: str) -> str:
        while name in same_as:
            name = same_as[name]
        return name

    for run in runs:
        if run.held_out and root(run.digest) != root(run.held_out):
            same_as[root(run.digest)] = root(run.held_out)
    return [root(run.digest) for run in runs]


def _is_rankable(run: Summary) -> bool:
    """A sweep's best trial has finished, even if the sweep has not."""
    is_finished = run.state == "complete" or run.kind == "sweep"
    return is_finished and run.score is not None and not run.trained_on_validation


def _metric_settings(run: Summary) -> list[object]:
    """Return what its metric depends on besides its name, such as the level of a quantile."""
    name = run.metric.rpartition("/")[2]
    outputs = run.outputs
    settings: list[object] = [
        config
        for output in outputs.values()
        for config in output.get("metric_configs", ())
        if config.get("name") == name and len(config) > 1
    ]
    if name in _DEFINED_BY_THE_LOSS:
        keys = ("loss_config", "objective", "weight", "transform")
        settings += [output.get(key) or None for output in outputs.values() for key in keys]
    return settings


def _direction(run: Summary) -> Direction | None:
    """It is unknown for a goal such as the latency, and if the metric's plugin is missing."""
    with suppress(UserError, LookupError, TypeError):
        if run.scored_run:
            return RunFolder(run.scored_run).features().directions()[run.metric]
    return None


def _cost(run: Summary, direction: Direction) -> float:
    assert run.score is not None
    return -run.score if direction == "maximize" else run.score


def _letters(number: int) -> str:
    """Return A for 0, Z for 25 and AA for 26."""
    earlier, last = divmod(number, 26)
    return (_letters(earlier - 1) if earlier else "") + chr(ord("A") + last)
