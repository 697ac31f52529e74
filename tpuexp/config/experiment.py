"""A validated experiment, and the checks that span its parts."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal

from annotated_types import MinLen

from tpuexp.catalog.callback import Callback
from tpuexp.catalog.ensemble import Ensemble, EnsembleMember
from tpuexp.catalog.feature import Direction, Features
from tpuexp.catalog.fields import Location, Names, Seed
from tpuexp.catalog.lookup import entries, find
from tpuexp.catalog.model import Model
from tpuexp.catalog.optimizer import Optimizer
from tpuexp.catalog.problem import Problem, Source
from tpuexp.catalog.trainer import Trainer
from tpuexp.config.features import unknown_goal
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import field_hints, leaf_hints, merged
from tpuexp.config.stages import Stage, check_stage, stage_hints, stages_of
from tpuexp.config.validation import check_value, split_name, unknown_key, validate
from tpuexp.core.errors import ConfigError, some
from tpuexp.core.events import Notice, emit, notify
from tpuexp.typing import JsonObject

ENTRY_KINDS = ("problem", "model", "trainer")
GROUPS = ("problem", "model", "hparams", "trainer", "search")
OUT = Annotated[str, Location()] | None
TAGS = Annotated[list[Annotated[str, MinLen(1)]], Names()]
TRACKERS = list[Literal["mlflow", "wandb"]]
_SIZED_KEYS = {"batch_size", "epochs"}


@dataclass(frozen=True)
class Experiment:
    """Everything that decides one training run."""

    problem: Problem
    model: Model
    hparams: HParams
    trainer: Trainer
    seed: Seed
    """Seeds the initial weights, shuffling, augmentation and a sweep's sampler."""
    tags: TAGS = field(default_factory=list, kw_only=True)
    """Labels to find the run by. They change no result, so a resume may change them."""
    trackers: TRACKERS = field(default_factory=list, kw_only=True)
    """Where the config, the curves, the scores, the report and the best model are sent."""

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> "Experiment":
        check_top_level(config)
        hparams = validate(HParams, config.get("hparams", {}), "hparams")
        experiment = cls(
            problem=entry_from_config("problem", config.get("problem")),
            model=entry_from_config("model", _with_model_shape(config.get("model"), hparams)),
            hparams=hparams,
            trainer=entry_from_config("trainer", config.get("trainer")),
            seed=check_value(Seed, config.get("seed", 0), "seed"),
            tags=list(dict.fromkeys(check_value(TAGS, config.get("tags", []), "tags"))),
            trackers=check_trackers(config.get("trackers", [])),
        )
        _ = experiment.stages  # building them validates them
        return experiment

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.hparams)

    def create_callbacks(self) -> list[Callback]:
        """Build `trainer.callbacks`. Loading a run skips this, since predicting needs none."""
        callbacks: dict[str, Callback] = {}
        for position, given in enumerate(self.trainer.callbacks):
            name, settings = split_name("callback", given, "trainer.callbacks")
            if name in callbacks:
                raise ConfigError(f"trainer.callbacks names {name} twice.", key="trainer.callbacks")
            entry = find("callback", name, "trainer.callbacks")
            callbacks[name] = validate(entry, settings, f"trainer.callbacks.{position}")
        return list(callbacks.values())

    def optimizers(self) -> list[Optimizer]:
        return [stage.hparams.create_optimizer() for stage in self.stages]

    def to_config(self) -> JsonObject:
        return {
            "problem": self.problem.to_config(),
            "model": self.model.to_config(),
            "hparams": asdict(self.hparams),
            "trainer": self.trainer.to_config(),
            "seed": self.seed,
            "tags": list(self.tags),
            "trackers": list(self.trackers),
        }

    @property
    def data_name(self) -> str:
        """A name that experiments share if they train on the same examples."""
        return repr(self.problem.to_config() | {"metric": None})

    def key_hints(self) -> dict[str, object]:
        """Return the type hint of each of its dotted keys."""
        hints: dict[str, object] = {"seed": Seed}
        for section in ("problem", "model", "hparams", "trainer"):
            hints |= leaf_hints(type(getattr(self, section)), f"{section}.")
        hints |= leaf_hints(type(self.optimizers()[-1]), "hparams.optimizer_options.")
        for stage in self.stages[:-1]:
            hints |= stage_hints(stage.name)
        return hints

    def training_examples(self, examples: Mapping[str, int]) -> int:
        """Return how many examples it trains on, given those of each split."""
        extra = examples["validation"] if self.problem.train_on_validation else 0
        return examples["train"] + extra

    def sized(self, examples: Mapping[str, int]) -> "Experiment":
        """Return it with a number for each stage's `batch_size` and `epochs` that is `auto`."""
        count, own = self.training_examples(examples), {}
        for stage in self.stages[:-1]:
            values = asdict(stage.hparams.sized(count))
            own[stage.name] = {key: values[key] for key in stage.own_keys & _SIZED_KEYS}
        stages = self.hparams.stages and merged(self.hparams.stages, own)
        return replace(self, hparams=replace(self.hparams.sized(count), stages=stages))

    def check_against(self, features: Features) -> None:
        """Check the settings that depend on the prepared data."""
        if self.problem.train_on_validation and (names := features._fitted_on_validation()):
            raise ConfigError(
                f"problem.train_on_validation leaves nothing to calibrate {names[0]} on, "
                "or to choose its threshold on.",
                "Give the threshold as a number and leave calibration out, or use problem.folds.",
                key="problem.train_on_validation",
            )
        if features.sample_weight:
            for output in features.outputs.values():
                output._full_scorer(weighted=True)
        for stage in self.stages:
            with stage.annotating_errors():
                check_stage(stage, features)

    def adapted(self, source: Source) -> Source:
        """Return the source with its inputs as the model needs them, such as tokenized."""
        inputs = self.model.adapt(source.features.inputs)
        return replace(source, features=replace(source.features, inputs=inputs))

    def goal(self, source: Source) -> tuple[str, Direction]:
        """Return the validation metric that picks the best epoch, and its direction."""
        directions = source.features.directions()
        default = next(iter(directions)) if len(source.features.outputs) == 1 else "loss"
        metric = self.problem.metric or source.metric or default
        if metric not in directions:
            raise unknown_goal(metric, source.features, directions, "problem.metric")
        return metric, directions[metric]


def _with_model_shape(model: object, hparams: HParams) -> object:
    """Fill the model's null keys from `hparams.model_shape`."""
    if not isinstance(model, Mapping):
        return model
    return {k: hparams.model_shape.get(k) if v is None else v for k, v in model.items()}


def with_capped_batches(
    experiment: Experiment, examples: Mapping[str, int], replicas: int
) -> Experiment:
    """Return it `sized` for each split's `examples`, with no batch larger than training needs.

    The rest of a larger batch would be padding. The config that a run saves keeps what was given.
    """
    count, given = experiment.training_examples(examples), experiment.hparams
    experiment = experiment.sized(examples)
    if automatic := [key for key in sorted(_SIZED_KEYS) if getattr(given, key) == "auto"]:
        chosen = " ".join(f"hparams.{key}={getattr(experiment.hparams, key)}" for key in automatic)
        emit(Notice(f"Chosen for {count:,} training examples: {chosen}", is_for_all_trials=False))
    problem, stages = experiment.problem, experiment.stages
    if problem.data_rules == 1 and any(stage.hparams.reference_batch_size for stage in stages):
        return experiment  # a stored run resumes at the learning rate that it began with
    parts = replicas * experiment.trainer.accumulate
    limit = math.ceil(count / parts) * parts
    too_large = [stage for stage in stages if stage.hparams.examples_per_step > limit]
    if not too_large:
        return experiment
    for key, size in {s.key("batch_size"): s.hparams.batch_size for s in too_large}.items():
        notify(f"{key}={size} is capped at {limit}: there are {count:,} training examples.")
    hparams = experiment.hparams
    own = {s.name: {"batch_size": limit} for s in too_large if "batch_size" in s.own_keys}
    capped = replace(
        hparams,
        batch_size=min(hparams.examples_per_step, limit),
        stages=merged(hparams.stages or {}, own),
    )
    return replace(experiment, hparams=capped)


def check_batch_divides(experiment: Experiment, replicas: int) -> None:
    micro_batches = experiment.trainer.accumulate
    for stage in reversed(experiment.stages):
        size, key = stage.hparams.batch_size, stage.key("batch_size")
        if size != "auto" and size % (parts := replicas * micro_batches):
            among = [f"{replicas} replicas"] if replicas > 1 else []
            if micro_batches > 1:
                among.append(f"the {micro_batches} micro-batches of trainer.accumulate")
            raise ConfigError(
                f"{key}={size} does not divide among {' times '.join(among)}.",
                f"Try {max(round(size / parts), 1) * parts}.",
                key=key,
            )


def check_trackers(names: object) -> TRACKERS:
    return list(dict.fromkeys(check_value(TRACKERS, names, "trackers")))


def check_top_level(config: Mapping[str, object]) -> None:
    known = [*GROUPS, "seed", "tags", "trackers", "out"]
    for key in config:
        if key not in known:
            # `epochs=3` most likely stands for `hparams.epochs=3`.
            raise unknown_key(str(key), [*known, "experiment", *leaf_hints(HParams, "hparams.")])


def entry_from_config(kind: str, section: object) -> Any:
    """Build the problem, model or trainer that a config section names."""
    if not isinstance(section, Mapping) or "name" not in section:
        raise ConfigError(
            f"The {kind} config does not say which {kind} it configures.",
            f"Add `name:` with one of {', '.join(sorted(entries(kind)))}.",
            key=kind,
        )
    if kind == "model" and section["name"] == Ensemble.name and "prepared_for" in section:
        members = [
            EnsembleMember(own["run"], own["weight"], entry_from_config(kind, own["model"]))
            for own in section["members"]
        ]
        return Ensemble(
            members=members, prepared_for=entry_from_config(kind, section["prepared_for"])
        )
    fields = {key: value for key, value in section.items() if key != "name"}
    entry = find(kind, str(section["name"]))
    try:
        return validate(entry, fields, kind)
    except ConfigError as error:
        name = (error.key or "").removeprefix(f"{kind}.")
        owners = [other for other, cls in entries(kind).items() if name in field_hints(cls)]
        if owners and name not in field_hints(entry):
            listed = some(sorted(owners), 8)
            error.args += (f"{kind}={entry.name} lacks it; these have it: {listed}.",)
        raise


def model_accepts(model: Model | type[Model], features: Features) -> bool:
    inputs, needed, allowed = features.inputs.values(), model.needs, model.accepts
    has_needed = needed is None or any(feature.is_one_of(needed) for feature in inputs)
    return has_needed and (allowed is None or all(f.is_one_of(allowed) for f in inputs))


def check_model_accepts(model: Model, features: Features) -> None:
    types = {feature.name for feature in features.inputs.values()}
    if not model_accepts(model, features):
        models = (entry for entry in entries("model").values() if issubclass(entry, Model))
        able = sorted(other.name for other in models if model_accepts(other, features))
        raise ConfigError(
            f"Model {model.name} does not take this problem's inputs ({', '.join(sorted(types))}).",
            f"These do: {', '.join(able)}.",
            key="model",
        )
