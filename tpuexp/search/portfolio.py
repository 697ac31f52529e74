"""`search.portfolio`: one study whose trials are recipes of different models, tried in order."""

import itertools
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import optuna

from tpuexp.catalog.learner import Learner
from tpuexp.catalog.lookup import find
from tpuexp.config.composition import Composition, compose
from tpuexp.config.experiment import Experiment, model_accepts
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import flatten
from tpuexp.config.overrides import Overrides, format_value, parse_value
from tpuexp.config.sources import PRIMARY
from tpuexp.core.errors import ConfigError, some
from tpuexp.data.sources import declared_features, open_source, resolve_auto
from tpuexp.search import algorithms
from tpuexp.search.space import Point, Space, experiment_keys, parse_space, space_entries

_KEY = "search.portfolio"
_FOLDS = 5
_MAX_WORKERS = 4  # each loads TensorFlow
_SEED_LIMIT = 2**31


@dataclass(frozen=True)
class _Family:
    """A model with an hparams set. Composing is slow, so its recipes share this."""

    composition: Composition
    space: Space


@dataclass(frozen=True)
class Portfolio:
    recipes: Sequence[Point]
    """Each has the `model`, perhaps an `hparams` set, and values of dotted keys."""
    families: Mapping[tuple[str, str | None], _Family]
    seed: int
    left_out: Sequence[str]
    """The models that do not take this problem's inputs."""

    def point(self, number: int) -> Point:
        """Return a trial's values. After the last recipe, each is varied at random in turn."""
        recipe = self.recipes[number % len(self.recipes)]
        seed = self._seed(number)
        if number < len(self.recipes):
            return recipe | {"seed": seed}
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        return recipe | algorithms.suggest(study.ask(), self._family(recipe).space) | {"seed": seed}

    def next_point(self, tried: Iterable[Point]) -> Point:
        """Return the first point that is not among these. Its seed tells each from the others."""
        seeds = {point.get("seed") for point in tried}
        return self.point(next(n for n in itertools.count() if self._seed(n) not in seeds))

    def variant(self, point: Point) -> Experiment:
        values = {key: value for key, value in point.items() if key not in ("model", "hparams")}
        experiment = self._family(point).composition.variant(values)
        if not isinstance(experiment.model, Learner):
            return experiment
        # The user's other hparams are meant for the networks, and would only cause warnings.
        return replace(experiment, hparams=HParams(class_weights=experiment.hparams.class_weights))

    def describe(self) -> str:
        models = ", ".join(dict.fromkeys(recipe["model"] for recipe in self.recipes))
        text = f"  {len(self.recipes)} recipes of {models}, and then random variants of them"
        if self.left_out:
            text += f"\n  left out, since they do not take these inputs: {some(self.left_out)}"
        return text

    def written_recipes(self) -> list[str]:
        """Return the recipes as `search.portfolio` takes them, with the user's own values."""
        return [
            shlex.join(f"{key}={format_value(value)}" for key, value in recipe.items())
            for recipe in self.recipes
        ]

    def detached(self) -> "Portfolio":
        families = self.families.items()
        copies = {key: replace(f, composition=f.composition.detached()) for key, f in families}
        return replace(self, families=copies)

    def _seed(self, number: int) -> int:
        return (self.seed + number) % _SEED_LIMIT  # members that start alike add less

    def _family(self, point: Point) -> _Family:
        return self.families[point["model"], point.get("hparams")]


def with_portfolio_defaults(composition: Composition, has_accelerator: bool | None) -> Composition:
    """Turn on folds, and on a CPU a worker for each core, unless the user has set these keys."""
    given = {*composition.overrides.typed, *composition.keys_in_files(("experiment/", PRIMARY))}
    trainer = composition.experiment.trainer
    if trainer.host_group():
        raise ConfigError("A portfolio's trials each train on one machine, not several hosts.")
    if "problem.folds" not in given and not composition.experiment.problem.folds:
        with_folds = composition.with_value("problem.folds", _FOLDS)
        # Most folds in time lack the recent examples, which their mean would be worse for.
        if open_source(with_folds.experiment.problem).folding != "time":
            composition = with_folds
    is_accelerated = trainer.is_accelerated() if has_accelerator is None else has_accelerator
    is_cpu = trainer.name == "cpu" or not is_accelerated
    if is_cpu and "search.workers" not in given and not composition.launcher:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        composition = composition.with_value("search.workers", min(cores or 1, _MAX_WORKERS))
    return composition


def plan_portfolio(composition: Composition) -> Portfolio:
    """Check every recipe. What the user has set, such as the model, wins over the recipes."""
    overrides, experiment = composition.overrides, composition.experiment
    if overrides.sweeps or space_entries(composition.search.space):
        raise ConfigError(f"A portfolio has its own recipes, so it takes no space. Set {_KEY}.")
    fixed = {*overrides.typed, *composition.keys_in_files(("experiment/", PRIMARY))}
    features, recipes, left_out = declared_features(experiment.problem), [], dict[str, None]()
    values = flatten(composition.config).items()
    own = {k: v for k, v in values if k in fixed and k.startswith(("model.", "hparams."))}
    own.pop("model.name", None)
    if named := overrides.choices.get("hparams"):
        own["hparams"] = named[0]
    for text in composition.search.portfolio:
        recipe = _parse(text)
        if overrides.choices.get("model", ["auto"])[0] not in ("auto", recipe["model"]):
            continue
        model = find("model", recipe["model"], _KEY)
        if not model._is_meant_for(features):
            continue
        if model_accepts(model, features):
            recipes.append(recipe | own)
        else:
            left_out[recipe["model"]] = None
    if not recipes:
        raise ConfigError(f"No recipe of {_KEY} suits model {experiment.model.name} on this data.")
    keys = dict.fromkeys((recipe["model"], recipe.get("hparams")) for recipe in recipes)
    families = {key: _family(composition, *key, fixed) for key in keys}
    portfolio = Portfolio(recipes, families, experiment.seed, list(left_out))
    for recipe in recipes:
        portfolio.variant(recipe)
    return portfolio


def _parse(text: str) -> Point:
    try:
        overrides = Overrides.parse(shlex.split(text))
    except ValueError as error:
        raise ConfigError(f"{_KEY} has an unclosed quote in: {text}", key=_KEY) from error
    sections = {key.partition(".")[0] for key in overrides.typed}
    if "model" not in overrides.choices or overrides.swept_keys or sections - {"model", "hparams"}:
        raise ConfigError(
            f"{_KEY} cannot take the recipe: {text}",
            "A recipe names one model, and may set hparams and their keys, as in",
            "  model=mlp model.width=512 hparams.dropout=0.3",
            key=_KEY,
        )
    recipe: Point = {group: names[0] for group, names in overrides.choices.items()}
    for key, given in overrides.fixed.items():
        recipe[key] = parse_value(key, given.partition("=")[2]).value()
    return recipe


def _family(study: Composition, model: str, hparams: str | None, fixed: set[str]) -> _Family:
    assert study.loader
    choices = dict(study.overrides.choices)
    choices["model"] = [model]
    if hparams:
        choices["hparams"] = [hparams]
    composition = resolve_auto(compose(study.loader, replace(study.overrides, choices=choices)))
    experiment = composition.experiment
    try:
        default = experiment.hparams.default_search or experiment.model.default_search()
    except ConfigError:  # it has no default space, so its variants differ in their seed alone
        return _Family(composition, Space((), {}))
    entries = space_entries(composition.with_choice("search", default).search.space)
    free = {key: entry for key, entry in entries.items() if key not in fixed}
    return _Family(composition, parse_space(free, *experiment_keys(experiment)))
