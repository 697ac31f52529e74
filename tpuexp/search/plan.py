"""Turns overrides into the studies of a sweep, each with an experiment, a space and seeds."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.config_loader import ConfigLoader

from tpuexp.catalog.problem import Problem
from tpuexp.config.composition import Composition, compose
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.config.hydra_app import AUTO
from tpuexp.config.keys import assign, leaf_hints
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.config.search import Search
from tpuexp.config.sources import PRIMARY
from tpuexp.core.errors import ConfigError, some, split_password
from tpuexp.data.sources import resolve_auto
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.goals import reporting_goals
from tpuexp.search.space import (
    Choices,
    Point,
    Space,
    experiment_keys,
    parse_space,
    some_values,
    space_entries,
)
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    from tpuexp.search.portfolio import Portfolio

DEFAULT_TRIALS = 20
_POINTS_TRIED = 12  # each takes a composition, and a mere typo fails in all of them


@dataclass(frozen=True)
class StudyPlan:
    name: str
    """Empty, unless the sweep lists entries and so has several studies."""
    listed: Mapping[str, int]
    """For each list of entries, such as `model=a,b`, the position of this study's entry."""
    composition: Composition
    space: Space
    seeds: tuple[int, ...]
    portfolio: "Portfolio | None" = None

    @property
    def experiment(self) -> Experiment:
        return self.composition.experiment

    @property
    def search(self) -> Search:
        return self.composition.search

    @property
    def trials(self) -> int | None:
        """The number of trials to run, or None if only `search.timeout` limits them."""
        if self.portfolio:
            return self.search.trials or (
                None if self.search.timeout else len(self.portfolio.recipes)
            )
        if self.space.is_discrete:
            points = len(self.space.points())
            return min(self.search.trials or points, points)
        return self.search.trials or (None if self.search.timeout else DEFAULT_TRIALS)

    @property
    def is_grid(self) -> bool:
        return self.space.is_discrete and not self.portfolio

    @property
    def ensemble_size(self) -> int:
        """Among how many of the best trials the ensemble is chosen."""
        return self.search.keep if self.search.ensemble is None else self.search.ensemble

    @property
    def models_kept(self) -> int:
        return max(self.search.keep, self.ensemble_size)

    def variant(self, values: Point) -> Experiment:
        """Return the experiment of a trial with these values."""
        return (self.portfolio or self.composition).variant(values)

    def detached(self) -> "StudyPlan":
        """Return a copy for another machine."""
        portfolio = self.portfolio and self.portfolio.detached()
        return replace(self, composition=self.composition.detached(), portfolio=portfolio)

    @cached_property
    def samples_grid(self) -> bool:
        """Whether the space is a grid whose points are sampled, and not taken in order."""
        if not self.is_grid:
            return False
        may_end_early = self.search.timeout is not None or self.search.target is not None
        if may_end_early and self.search.sampler not in ("auto", "grid"):
            return True
        return self.trials != len(self.space.points())

    @property
    def uses_sampler(self) -> bool:
        """Whether Optuna chooses the points. A grid needs it only to learn from the scores."""
        learns = self.search.sampler not in ("auto", "grid", "random")
        return not self.space.is_discrete or (self.samples_grid and learns)

    @property
    def local_workers(self) -> int:
        """How many workers run on this machine."""
        launcher = self.composition.launcher
        return 0 if launcher and launcher.is_remote else self.search.workers

    def describe(self) -> str:
        budget = f"{self.trials} trials" if self.trials else f"{self.search.timeout:g} seconds"
        if self.portfolio:
            how = f"a portfolio, for {budget}\n{self.portfolio.describe()}"
        elif not self.space.is_discrete:
            sampler = "tpe" if self.search.sampler == "auto" else self.search.sampler
            how = f"{budget} by {sampler}"
        elif self.samples_grid:
            way = f"by {self.search.sampler}" if self.uses_sampler else "at random"
            how = f"{self.trials} of the grid's {len(self.space.points())} points, sampled {way}"
        else:
            how = "a grid of 1 point" if self.trials == 1 else f"a grid of {self.trials} points"
        lines = [f"Search ({self.name}): {how}" if self.name else f"Search: {how}"]
        for parameter in self.space.parameters:
            line = f"  {parameter.key}: {parameter.domain}"
            conditions = [f"{key} is in {format_value(v)}" for key, v in parameter.when.items()]
            lines.append(f"{line}, when {' and '.join(conditions)}" if conditions else line)
        unordered = [p.key for p in self.space.parameters if not p.is_ordered]
        if unordered and self.uses_sampler and self.search.sampler == "cmaes":
            lines.append(f"  cmaes takes no choices, so it draws {some(unordered)} at random")
        if len(self.seeds) > 1:
            lines.append(f"  each averaged over the seeds {', '.join(map(str, self.seeds))}")
        return "\n".join([*lines, *self._describe_shared_stages()])

    def _describe_shared_stages(self) -> Iterator[str]:
        stages, keys = self.experiment.stages[:-1], self.space.keys
        for stage in stages:
            own = {stage.key(name) for name in leaf_hints(HParams)} | {stage.key("image_size")}
            if searched := [k for k in keys if k in own or not k.startswith("hparams.")]:
                yield f"  the stage {stage.name} is trained anew for each {some(searched)}"
                return
            yield f"  the stage {stage.name} is trained once, for all trials"

    def space_config(self) -> JsonObject:
        swept = {parameter.key: parameter.to_config() for parameter in self.space.parameters}
        if len(self.seeds) > 1:
            swept["seed"] = str(Choices(self.seeds))
        return swept

    def to_config(self) -> JsonObject:
        space: JsonObject = {}
        for key, entry in self.space_config().items():
            assign(space, key, entry)
        storage = self.search.storage and split_password(self.search.storage)[0]
        search = asdict(self.search) | {"storage": storage, "space": space}
        config = self.experiment.to_config() | {"search": search}
        if self.portfolio:  # its recipes hold all that is set of models and hparams
            search["portfolio"] = self.portfolio.written_recipes()
            config["model"] = {"name": AUTO}
            del config["hparams"]
        return config


def plan_studies(
    loader: ConfigLoader,
    overrides: Overrides,
    *,
    has_accelerator: bool | None = None,
    trains_here: bool = False,
) -> list[StudyPlan]:
    """Plan a study for each combination of listed entries.

    Give `has_accelerator` if the sweep will train on another machine than this one.
    """
    lists = {group: options for group, options in overrides.choices.items() if len(options) > 1}
    plans: list[StudyPlan] = []
    for positions in itertools.product(*(range(len(options)) for options in lists.values())):
        listed = dict(zip(lists, positions, strict=True))
        chosen = {group: [lists[group][position]] for group, position in listed.items()}
        own = replace(overrides, choices=overrides.choices | chosen)
        name = "-".join(_folder_name(str(option)) for (option,) in chosen.values())
        if any(plan.name == name for plan in plans):
            name += f"-{len(plans) + 1}"
        composition = _valid_composition(loader, own, trains_here=trains_here)
        plans.append(_plan_for_machine(name, listed, composition, has_accelerator))
    if plans[0].composition.launcher and len({plan.search.storage for plan in plans}) > 1:
        raise ConfigError("With a launcher, the studies of a sweep need one search.storage.")
    return plans


def _valid_composition(
    loader: ConfigLoader, overrides: Overrides, *, trains_here: bool
) -> Composition:
    """Compose a study's experiment, with values of the space if the defaults do not fit.

    In `model.heads=3 model.width=48,96`, the heads do not divide the width that no trial has.
    """
    try:
        return resolve_auto(compose(loader, overrides), trains_here=trains_here)
    except ConfigError:
        options = [
            [(key, f"++{key}={format_value(value)}") for value in some_values(key, text)]
            for key, text in overrides.sweeps.items()
        ]
        points = itertools.product(*options) if options else ()
        for point in itertools.islice(points, _POINTS_TRIED):
            with suppress(ConfigError):
                at_point = replace(overrides, fixed=overrides.fixed | dict(point))
                return resolve_auto(compose(loader, at_point), trains_here=trains_here)
        raise


def _plan_for_machine(
    name: str, listed: Mapping[str, int], composition: Composition, has_accelerator: bool | None
) -> StudyPlan:
    """Use this hardware's default space, unless the sweep was started with the other one."""
    experiment = composition.experiment
    if composition.search.portfolio:
        return _plan_portfolio(name, listed, composition, has_accelerator)
    if not experiment.hparams.accelerator_search:
        return _plan(name, listed, composition, is_accelerated=False)
    if has_accelerator is None:
        has_accelerator = experiment.trainer.is_accelerated()
    is_accelerated = has_accelerator and experiment.trainer.name != "cpu"
    plan = _plan(name, listed, composition, is_accelerated=is_accelerated)
    stored = _stored_space(composition.out, name)
    if stored is not None and stored != _space_of(plan):
        other = _plan(name, listed, composition, is_accelerated=not is_accelerated)
        return other if stored == _space_of(other) else plan
    return plan


def _space_of(plan: StudyPlan) -> object:
    return plan.to_config()["search"]["space"]


def _stored_space(out: str | None, study: str) -> object:
    if not out or "://" in out:
        return None
    sweep = SweepFolder(Path(out))
    folder = sweep.study(study) if study else sweep
    if not (folder.is_started and folder.has_config):
        return None
    return (folder.read_config().get("search") or {}).get("space")


def _plan(
    name: str, listed: Mapping[str, int], composition: Composition, *, is_accelerated: bool
) -> StudyPlan:
    composition, entries = _choose_space(composition, is_accelerated)
    composition = reporting_goals(composition)
    experiment, search = composition.experiment, composition.search
    hints, values = experiment_keys(experiment)
    with composition.annotating_errors("search.space."):
        _check_problem_keys(experiment.problem, entries.keys() & hints.keys())
        space = parse_space(entries, hints, values)
    seeds = (experiment.seed,)
    for parameter in space.parameters:
        if parameter.key == "seed":
            if not isinstance(parameter.domain, Choices) or parameter.when:
                raise ConfigError("Seeds are replicates, never tuned. List them: seed=1,2,3")
            seeds = parameter.domain.values
    space = replace(space, parameters=tuple(p for p in space.parameters if p.key != "seed"))
    if search.sampler == "grid" and not space.is_discrete:
        raise ConfigError(
            "search.sampler=grid needs a space of choices and ranges, of at most 100,000 points.",
            "Replace each interval, or use another sampler.",
        )
    _check_sharing(composition)
    return StudyPlan(name, listed, composition, space, seeds)


def _plan_portfolio(
    name: str, listed: Mapping[str, int], composition: Composition, has_accelerator: bool | None
) -> StudyPlan:
    from tpuexp.search.portfolio import plan_portfolio, with_portfolio_defaults  # it loads Optuna

    composition = with_portfolio_defaults(reporting_goals(composition), has_accelerator)
    _check_sharing(composition)
    seeds, portfolio = (composition.experiment.seed,), plan_portfolio(composition)
    return StudyPlan(name, listed, composition, Space((), {}), seeds, portfolio)


def _check_sharing(composition: Composition) -> None:
    """Check the database and the folder that the machines of a sweep have to share."""
    launcher, out, storage = composition.launcher, composition.out, composition.search.storage
    if storage and not re.match(r"postgres(ql)?(\+\w+)?://", storage):
        raise ConfigError("search.storage takes a URL such as postgresql://user@host/database.")
    if launcher and launcher.is_remote and not (storage and out):
        raise ConfigError(
            f"{launcher} needs search.storage, and an out= that every machine shares.",
            "As in: out=/mnt/shared/sweep search.storage=postgresql://user@host/database",
        )
    if launcher and out and "://" in out:
        raise ConfigError(f"{launcher} needs an out= that is a shared folder, not {out}.")
    if storage and (not out or "://" in out):
        raise ConfigError(
            "search.storage needs an out= that every machine of the sweep shares, not a URL.",
            "The database holds the trials' scores, and that folder their models.",
        )


def _check_problem_keys(problem: Problem, keys: Iterable[str]) -> None:
    if (allowed := problem.sweepable_keys) is None:
        return
    for key in keys:
        if key.startswith("problem.") and key.split(".")[1] not in (*allowed, "features"):
            raise ConfigError(f"{key} cannot be swept: every trial must be scored in the same way.")


def _choose_space(composition: Composition, is_accelerated: bool) -> tuple[Composition, JsonObject]:
    """Use the default space, unless the user names a search or gives a space."""
    overrides = composition.overrides
    excluded = set(overrides.fixed)
    has_own = overrides.sweeps or any(space_entries(composition.search.space).values())
    if composition.choices["search"] == AUTO and not has_own:
        experiment = composition.experiment
        hparams = experiment.hparams
        default = hparams.default_search or experiment.model.default_search()
        if hparams.accelerator_search and is_accelerated:
            default = hparams.accelerator_search
        composition = composition.with_choice("search", default)
        excluded |= composition.keys_in_files(("experiment/", PRIMARY)).keys()
    entries = space_entries(composition.search.space)
    kept = {key: entry for key, entry in entries.items() if key not in excluded}
    return composition, kept | overrides.sweeps


def _folder_name(option: str) -> str:
    # An experiment file from elsewhere is stored as _STEM-DIGEST.
    stored = re.fullmatch(r"_(.*)-[0-9a-f]{6}", option)
    return (stored[1] if stored else option).replace("/", "_")
