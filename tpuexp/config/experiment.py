"""A validated experiment, and the checks that span its parts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from tpuexp.catalog.feature import Direction, Features
from tpuexp.catalog.fields import Location, Seed
from tpuexp.catalog.lookup import entries, find
from tpuexp.catalog.model import Model
from tpuexp.catalog.problem import Problem, Source
from tpuexp.catalog.trainer import Trainer
from tpuexp.config.hparams import HParams
from tpuexp.config.keys import field_hints, leaf_hints
from tpuexp.config.recipe_checks import check_initial_weights, check_recipe
from tpuexp.config.stages import Stage, stage_hints, stages_of
from tpuexp.config.validation import check_value, unknown_key, validate
from tpuexp.core.errors import ConfigError, some

ENTRY_KINDS = ("problem", "model", "trainer")
GROUPS = ("problem", "model", "hparams", "trainer", "search")
OUT = Annotated[str, Location()] | None


@dataclass(frozen=True)
class Experiment:
    problem: Problem
    model: Model
    hparams: HParams
    trainer: Trainer
    seed: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Experiment":
        check_top_level(config)
        hparams = validate(HParams, config.get("hparams", {}), "hparams")
        experiment = cls(
            problem=entry_from_config("problem", config.get("problem")),
            model=entry_from_config("model", _shaped(config.get("model"), hparams)),
            hparams=hparams,
            trainer=entry_from_config("trainer", config.get("trainer")),
            seed=check_value(Seed, config.get("seed", 0), "seed"),
        )
        _ = experiment.stages
        return experiment

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.hparams)

    def to_config(self) -> dict[str, Any]:
        return {
            "problem": self.problem.to_config(),
            "model": self.model.to_config(),
            "hparams": asdict(self.hparams),
            "trainer": self.trainer.to_config(),
            "seed": self.seed,
        }

    @property
    def data_name(self) -> str:
        """The same for experiments that train on the same examples."""
        return repr(self.problem.to_config() | {"metric": None})

    def key_hints(self) -> dict[str, Any]:
        """The type of each of its dotted keys."""
        hints: dict[str, Any] = {"seed": Seed}
        for section in ("problem", "model", "hparams", "trainer"):
            hints |= leaf_hints(type(getattr(self, section)), f"{section}.")
        for stage in self.stages[:-1]:
            hints |= stage_hints(stage.name)
        return hints

    def check_against(self, features: Features) -> None:
        """The hparams that depend on the prepared data."""
        check_initial_weights(self.hparams)
        for stage in self.stages:
            with stage.annotating_errors():
                check_recipe(stage, features)

    def adapted(self, source: Source) -> Source:
        """The source with its inputs as the model needs them prepared."""
        inputs = self.model.adapt(source.features.inputs)
        return replace(source, features=replace(source.features, inputs=inputs))

    def goal(self, source: Source) -> tuple[str, Direction]:
        """The validation metric that picks the best epoch."""
        directions = source.features.directions()
        default = next(iter(directions)) if len(source.features.outputs) == 1 else "loss"
        metric = self.problem.metric or source.metric or default
        if metric not in directions:
            error = ConfigError.unknown("metric", metric, directions, key="problem.metric")
            if (name := metric.rpartition("/")[2]) in entries("metric"):
                error.args += (f"Add it to an output first: problem.features.NAME.metrics={name}",)
            raise error
        return metric, directions[metric]


def _shaped(model: Any, hparams: HParams) -> Any:
    if not isinstance(model, Mapping):
        return model
    return {k: hparams.model_shape.get(k) if v is None else v for k, v in model.items()}


def check_batch_divides(experiment: Experiment, replicas: int) -> None:
    pieces = experiment.trainer.accumulate
    for stage in reversed(experiment.stages):
        size, key = stage.hparams.batch_size, stage.key("batch_size")
        if size % (parts := replicas * pieces):
            among = [f"{replicas} replicas"] * (replicas > 1)
            among += [f"the {pieces} pieces of trainer.accumulate"] * (pieces > 1)
            raise ConfigError(
                f"{key}={size} does not divide among {' times '.join(among)}.",
                f"Try {max(round(size / parts), 1) * parts}.",
                key=key,
            )


def check_top_level(config: Mapping[str, Any]) -> None:
    known = [*GROUPS, "seed", "out"]
    for key in config:
        if key not in known:
            # `epochs=3` most likely stands for `hparams.epochs=3`.
            raise unknown_key(str(key), [*known, "experiment", *leaf_hints(HParams, "hparams.")])


def entry_from_config(kind: str, section: Any) -> Any:
    if not isinstance(section, Mapping) or "name" not in section:
        raise ConfigError(
            f"The {kind} config does not say which {kind} it configures.",
            f"Add `name:` with one of {', '.join(sorted(entries(kind)))}.",
            key=kind,
        )
    fields = {key: value for key, value in section.items() if key != "name"}
    entry = find(kind, str(section["name"]))
    try:
        return validate(entry, fields, kind)
    except ConfigError as error:
        name = (error.key or "").removeprefix(f"{kind}.")
        owners = [other for other, cls in entries(kind).items() if name in field_hints(cls)]
        if owners and name not in field_hints(entry):
            error.args += (
                f"{kind}={entry.name} lacks it; these have it: {some(sorted(owners), 8)}.",
            )
        raise


def check_model_accepts(model: Model, features: Features) -> None:
    def takes(candidate: Any) -> bool:
        needs, accepts = candidate.needs, candidate.accepts
        has_needed = needs is None or any(feature.is_one_of(needs) for feature in inputs)
        return has_needed and (accepts is None or all(f.is_one_of(accepts) for f in inputs))

    inputs = features.inputs.values()
    types = {feature.name for feature in inputs}
    if not takes(model):
        able = sorted(name for name, candidate in entries("model").items() if takes(candidate))
        raise ConfigError(
            f"Model {model.name} does not take this problem's inputs ({', '.join(sorted(types))}).",
            f"These do: {', '.join(able)}.",
            key="model",
        )
