"""The schema of the `search` section, which configures a sweep."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, MinLen

from tpuexp.catalog.fields import Count, Location
from tpuexp.typing import JsonObject

Seconds = Annotated[float, Gt(0)]


@dataclass(frozen=True, kw_only=True)
class Bounds:
    min: float | None = None
    """The lowest value that is allowed."""
    max: float | None = None
    """The highest value that is allowed."""


@dataclass(frozen=True, kw_only=True)
class Search:
    trials: Count | None = None
    """The total number of trials, over all restarts and machines."""
    timeout: Seconds | None = None
    """No trial starts after this many seconds, counted over all restarts."""
    target: float | None = None
    """No trial starts once the first goal has reached this value."""

    metric: str | Annotated[list[str], MinLen(1)] | None = None
    """The goal, or a list of goals. By default it is the problem's metric."""
    constraints: dict[str, Bounds] = field(default_factory=dict)
    """The bounds that a trial must meet, by metric or cost."""

    sampler: Literal["auto", "tpe", "random", "grid", "quasi_random", "cmaes", "nsga2"] = "auto"
    """The algorithm that chooses each trial's values. `auto` is TPE, except on a grid."""
    pruner: Literal["auto", "median", "successive_halving", "hyperband", "none"] = "auto"
    """The rule that stops trials which fall behind."""
    start_from: Annotated[str, Location()] | None = None
    """The folder of an earlier sweep to learn from."""
    rerun_best: Annotated[int, Ge(0)] = 0
    """How many of the best trials are trained again with other seeds at the end."""
    rerun_seeds: Annotated[int, Ge(2)] = 3
    """Over how many seeds those trials are averaged."""

    workers: Count = 1
    """The number of worker processes, or with a launcher, of jobs."""
    pack: Annotated[int, Ge(1), Le(256)] | Literal["auto"] = "auto"
    """How many runs a worker trains together in one step. 1 is one at a time."""
    trial_timeout: Seconds | None = None
    """A trial counts as hung after this many seconds."""
    max_failures: Count = 5
    """The sweep stops after this many failed trials."""
    keep: Count = 3
    """How many of the best trials keep their model."""
    ensemble: Annotated[int, Ge(0)] | None = None
    """Among how many of the best trials the ensemble is chosen. By default, `keep`."""
    storage: Annotated[str, Location()] | None = None
    """A PostgreSQL URL, for a sweep on several machines."""

    space: JsonObject = field(default_factory=dict)
    """The keys to search, each with a sweep such as `interval(0, 0.5)` or `choice(a, b)`."""
    portfolio: list[str] = field(default_factory=list)
    """Recipes of different models to try, in place of a space."""
