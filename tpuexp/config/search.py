"""The schema of the `search` section, which configures a sweep."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, MinLen

from tpuexp.catalog.fields import Count, Location
from tpuexp.typing import JsonObject

Seconds = Annotated[float, Gt(0)]


@dataclass(frozen=True, kw_only=True)
class Bounds:
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    trials: Count | None = None
    timeout: Seconds | None = None
    target: float | None = None

    metric: str | Annotated[list[str], MinLen(1)] | None = None
    constraints: dict[str, Bounds] = field(default_factory=dict)

    sampler: Literal["auto", "tpe", "random", "grid", "quasi_random", "cmaes", "nsga2"] = "auto"
    pruner: Literal["auto", "median", "successive_halving", "hyperband", "none"] = "auto"
    start_from: Annotated[str, Location()] | None = None
    rerun_best: Annotated[int, Ge(0)] = 0
    rerun_seeds: Annotated[int, Ge(2)] = 3

    workers: Count = 1
    trial_timeout: Seconds | None = None
    max_failures: Count = 5
    keep: Count = 3
    ensemble: Annotated[int, Ge(0)] | None = None  # among how many trials; by default, `keep`
    storage: Annotated[str, Location()] | None = None

    space: JsonObject = field(default_factory=dict)
    portfolio: list[str] = field(default_factory=list)  # recipes to try, in place of a space
