"""Decides which runs' scores compare, ranks those, and finds the keys in which runs differ."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tpuexp.catalog.feature import Direction
from tpuexp.core.errors import UserError
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.summary import Summary

_HAVE_OWN_COLUMN = (
    "problem.name",
    "problem.path",
    "problem.dataset",
    "problem.metric",
    "model.name",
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
    # Equal shards show that two runs had the same examples, even if the file was moved or copied.
    held_out = {r.shards.get("digest"): key for r in scored if (key := r.shards.get("held_out"))}
    groups = defaultdict(list)
    for run in scored:
        digest, folds = run.shards.get("digest"), run.config.get("problem.folds")
        examples = held_out.get(digest, digest)
        groups[repr((examples, folds, run.metric, _metric_settings(run)))].append(run)
    found: list[Ranking] = []
    for group in sorted(groups.values(), key=lambda group: len(group) == 1):
        if direction := next(filter(None, map(_direction, group)), None):
            group.sort(key=lambda run: _cost(run, direction))
            found.append(Ranking(_letters(len(found)), direction, group))
    return found


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """Return the keys with several values. Those that vary for one model and data set come first.

    It is no difference that a run lacks a key, as one model lacks those of another.
    """
    peers = defaultdict(list)
    for run in runs:
        peers[run.data, run.model].append(run)
    tuned = [key for group in peers.values() for key in _varying(group)]
    return [key for key in dict.fromkeys([*tuned, *_varying(runs)]) if key not in _HAVE_OWN_COLUMN]


def _varying(runs: Iterable[Summary]) -> list[str]:
    first: dict[str, object] = {}
    varying = {
        key
        for run in runs
        for key, value in run.config.items()
        if first.setdefault(key, value) != value
    }
    return [key for key in first if key in varying]


def _is_rankable(run: Summary) -> bool:
    """A sweep's best trial has finished, even if the sweep has not."""
    is_finished = run.state == "complete" or run.kind == "sweep"
    return is_finished and run.score is not None and not run.trained_on_validation


def _metric_settings(run: Summary) -> list[object]:
    """Return what its metric depends on besides its name, such as the level of a quantile."""
    name = run.metric.rpartition("/")[2]
    outputs: Mapping[str, Mapping[str, list[Mapping[str, object]]]]
    outputs = run.shards.get("features", {}).get("outputs", {})
    settings: list[object] = [
        config
        for output in outputs.values()
        for config in output.get("metric_configs", ())
        if config.get("name") == name and len(config) > 1
    ]
    if name in _DEFINED_BY_THE_LOSS:
        keys = ("loss_config", "objective", "weight")
        settings += [output.get(key) or None for output in outputs.values() for key in keys]
    return settings


def _direction(run: Summary) -> Direction | None:
    """It is unknown for a goal such as the latency, and if the metric's plugin is missing."""
    with suppress(UserError, LookupError, TypeError):
        return run.scored_run and RunFolder(run.scored_run).features().directions()[run.metric]
    return None


def _cost(run: Summary, direction: Direction) -> float:
    assert run.score is not None
    return -run.score if direction == "maximize" else run.score


def _letters(number: int) -> str:
    """Return A for 0, Z for 25 and AA for 26."""
    earlier, last = divmod(number, 26)
    return (_letters(earlier - 1) if earlier else "") + chr(ord("A") + last)
