"""Builds the stages of training, and checks each stage's hparams against the prepared data.

The stages are those in `hparams.stages`, followed by a last one that has the set's own keys.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Annotated

from annotated_types import Ge

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.config.hparams import HParams, Pruning
from tpuexp.config.keys import flatten, leaf_hints, merged
from tpuexp.config.validation import check_value, unknown_key, validate
from tpuexp.core.errors import ConfigError
from tpuexp.typing import JsonObject

LAST = "last"
IMAGE_SIZE = Annotated[int, Ge(4)] | None
RUN_WIDE_KEYS = (
    *("stages", "default_search", "accelerator_search", "model_shape"),
    *("initial_weights", "prune", "conv_widths"),
)
_EXAMPLE = "As in: stages: {probe: {unfreeze: 0, epochs: 5}}"


@dataclass(frozen=True)
class Stage:
    """A stretch of training with its own hparams. Its weights carry over to the next."""

    name: str
    """Its name, which is empty if it is the only stage."""
    number: int
    """Its position, counted from 0."""
    hparams: HParams
    image_size: int | None = None
    own_keys: frozenset[str] = frozenset()
    """The dotted keys that it sets, and so does not take from the last stage."""

    @property
    def is_last(self) -> bool:
        return self.name in ("", LAST)

    def key(self, name: str) -> str:
        """Return the dotted key that gives this stage its value of `name`."""
        return f"{_section(self.name)}.{name}" if name in self.own_keys else f"hparams.{name}"

    @contextmanager
    def annotating_errors(self) -> Iterator[None]:
        """Point a ConfigError about `hparams.KEY` to this stage, if the stage sets that key."""
        try:
            yield
        except ConfigError as error:
            name = (error.key or "").removeprefix("hparams.")
            if any(f"{own}.".startswith(f"{name}.") for own in self.own_keys):
                error.key = f"{_section(self.name)}.{name}"
                error.args += (f"That is the stage {self.name}'s: change {error.key}.",)
            raise


def stages_of(hparams: HParams) -> list[Stage]:
    earlier = {name: own for name, own in (hparams.stages or {}).items() if own is not None}
    last = replace(hparams, stages=None)
    last.create_optimizer()  # which validates its options
    unpruned = replace(last, prune=Pruning())
    stages = [_build_stage(n, name, own, unpruned) for n, (name, own) in enumerate(earlier.items())]
    return [*stages, Stage(LAST if stages else "", len(stages), last)]


def stage_hints(name: str) -> dict[str, object]:
    """Return the type hint of each dotted key of a stage other than the last."""
    hints = leaf_hints(HParams) | {"image_size": IMAGE_SIZE}
    return {
        f"{_section(name)}.{key}": hint
        for key, hint in hints.items()
        if key.partition(".")[0] not in RUN_WIDE_KEYS
    }


def with_named_stages(hparams: JsonObject) -> JsonObject:
    """Turn a list of stages into a section, whose keys can be overridden and searched."""
    if not isinstance(hparams.get("stages"), list):
        return hparams
    named: JsonObject = {}
    for number, stage in enumerate(hparams["stages"], 1):
        name = f"stage{number}"
        if isinstance(stage, dict):
            name = str(stage.get("name", name))
            stage = {key: value for key, value in stage.items() if key != "name"}
        if name in named:
            raise ConfigError(f"Two stages are named {name}.", key="hparams.stages")
        named[name] = stage
    return hparams | {"stages": named}


def _build_stage(number: int, name: str, own: object, last: HParams) -> Stage:
    section = _section(name)
    if name == LAST:
        raise ConfigError(
            f"{section}: the last stage has the set's own keys, such as hparams.epochs.",
            key=section,
        )
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not isinstance(own, Mapping):
        raise ConfigError(
            f"{section} is not a stage, which needs keys and a name of letters, digits and _.",
            _EXAMPLE,
            key=section,
        )
    known = list(stage_hints(name))
    for key in own:
        if key != "augment" and f"{section}.{key}" not in known:
            raise unknown_key(f"{section}.{key}", [*known, f"{section}.augment"])
    values = merged(asdict(last), {k: v for k, v in own.items() if k != "image_size"})
    if values["augment"] is None:  # `augment: null` turns it all off
        values["augment"] = {}
    for key in ("class_weights", "goal"):  # these are replaced whole, even if they are mappings
        values[key] = own.get(key, values[key])
    if values["optimizer"] != last.optimizer:  # another optimizer has other options
        values["optimizer_options"] = own.get("optimizer_options")
    hparams = validate(HParams, values, section)
    hparams.create_optimizer(section)
    own_keys = {*flatten(own), *own.keys() - {"augment"}}
    if own.get("augment", {}) is None:
        own_keys |= {key for key in leaf_hints(HParams) if key.startswith("augment.")}
    image_size = check_value(IMAGE_SIZE, own.get("image_size"), f"{section}.image_size")
    return Stage(name, number, hparams, image_size, own_keys=frozenset(own_keys))


def _section(name: str) -> str:
    return f"hparams.stages.{name}"


def check_stage(stage: Stage, features: Features) -> None:
    _check_mixing(stage.hparams, features)
    _check_class_weights(stage.hparams, features)
    _check_images(stage, features)
    _check_known(stage.hparams.goal, "metric", features.directions(), "hparams.goal")


def _check_mixing(hparams: HParams, features: Features) -> None:
    if hparams.augment.mixes and len(features.inputs) > 1:
        raise ConfigError("mixup and cutmix need a problem with one input.", key="hparams.augment")
    if hparams.augment.mixes and any(f.dtype != "float32" for f in features.outputs.values()):
        raise ConfigError("mixup and cutmix cannot blend tokens.", key="hparams.augment")
    if hparams.augment.mixes and features.sample_weight:
        raise ConfigError("mixup and cutmix cannot blend weighted rows.", key="hparams.augment")


def _check_class_weights(hparams: HParams, features: Features) -> None:
    weights = hparams.class_weights
    classes = [name for output in features.outputs.values() for name in output.class_names()]
    if weights != "none" and not classes:
        raise ConfigError("No output has classes to weigh.", key="hparams.class_weights")
    _check_known(weights, "class", classes, "hparams.class_weights")


def _check_known(value: object, what: str, known: Collection[str], key: str) -> None:
    """If the value is a mapping, check that its names are all known."""
    if isinstance(value, dict):
        for name in value:
            if name not in known:
                raise ConfigError.unknown(what, name, known, key)


def _check_images(stage: Stage, features: Features) -> None:
    sides = [feature.shape[0] for feature in features.inputs.values() if feature.is_picture]
    is_generating = any(isinstance(f, GeneratedFeature) for f in features.outputs.values())
    if stage.hparams.test_flips != "none" and (is_generating or not sides):
        why = "generated tokens cannot be averaged" if sides else "no input is an image"
        raise ConfigError(
            f"Test-time flips do not suit this problem: {why}.",
            "Set hparams.test_flips=none.",
            key="hparams.test_flips",
        )
    if stage.image_size and stage.image_size > max(sides, default=0):
        have = f"images of {max(sides)} pixels" if sides else "no images"
        raise ConfigError(
            f"A stage cannot train at {stage.image_size} pixels: the problem has {have}.",
            "The last stage has the problem's own size, and earlier ones may be smaller.",
            key="hparams.image_size",
        )
