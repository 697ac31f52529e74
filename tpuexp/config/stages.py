"""The stages of a recipe: those in `hparams.stages`, and then the set's own keys as the last."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from annotated_types import Ge

from tpuexp.config.hparams import HParams, Pruning
from tpuexp.config.keys import flatten, leaf_hints, merged
from tpuexp.config.validation import check_value, unknown_key, validate
from tpuexp.core.errors import ConfigError

LAST = "last"
_IMAGE_SIZE = Annotated[int, Ge(4)] | None
_OF_THE_WHOLE_SET = (
    *("stages", "default_search", "accelerator_search", "model_shape"),
    *("initial_weights", "prune", "conv_widths"),
)
_EXAMPLE = "As in: stages: {probe: {unfreeze: 0, epochs: 5}}"


@dataclass(frozen=True)
class Stage:
    name: str
    """Empty if it is the only one."""
    number: int
    """Counted from 0."""
    hparams: HParams
    image_size: int | None = None
    own_keys: frozenset[str] = frozenset()
    """The dotted keys that it sets, and so does not take from the last stage."""

    @property
    def is_last(self) -> bool:
        return self.name in ("", LAST)

    def key(self, name: str) -> str:
        """The dotted key that gives this stage its value of `name`."""
        return f"{_section(self.name)}.{name}" if name in self.own_keys else f"hparams.{name}"

    @contextmanager
    def annotating_errors(self) -> Iterator[None]:
        """For checks that know nothing of stages."""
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
    unpruned = replace(last, prune=Pruning())
    stages = [_stage(number, *pair, unpruned) for number, pair in enumerate(earlier.items())]
    return [*stages, Stage(LAST if stages else "", len(stages), last)]


def stage_hints(name: str) -> dict[str, Any]:
    """The type of each dotted key of an earlier stage."""
    hints = leaf_hints(HParams) | {"image_size": _IMAGE_SIZE}
    return {
        f"{_section(name)}.{key}": hint
        for key, hint in hints.items()
        if key.partition(".")[0] not in _OF_THE_WHOLE_SET
    }


def with_named_stages(hparams: Any) -> Any:
    """A list of stages becomes a section, whose keys can be overridden and searched."""
    if not (isinstance(hparams, dict) and isinstance(hparams.get("stages"), list)):
        return hparams
    named: dict[str, Any] = {}
    for number, stage in enumerate(hparams["stages"], 1):
        name = f"stage{number}"
        if isinstance(stage, dict):
            name = str(stage.get("name", name))
            stage = {key: value for key, value in stage.items() if key != "name"}
        if name in named:
            raise ConfigError(f"Two stages are named {name}.", key="hparams.stages")
        named[name] = stage
    return hparams | {"stages": named}


def _stage(number: int, name: str, own: Any, last: HParams) -> Stage:
    section = _section(name)
    if name == LAST:
        raise ConfigError(
            f"{section}: the last stage has the set's own keys, such as hparams.epochs.",
            key=section,
        )
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not isinstance(own, Mapping):
        raise ConfigError(
            f"{section} is no stage: each has a name of letters, digits and _, and keys under it.",
            _EXAMPLE,
            key=section,
        )
    known = list(stage_hints(name))
    for key in own:
        if key != "augment" and f"{section}.{key}" not in known:
            raise unknown_key(f"{section}.{key}", [*known, f"{section}.augment"])
    values = merged(asdict(last), {k: v for k, v in own.items() if k != "image_size"})
    values["augment"] = {} if values["augment"] is None else values["augment"]
    for key in ("class_weights", "goal"):  # one value each, though it may be a mapping
        values[key] = own.get(key, values[key])
    own_keys = {*flatten(own), *own.keys() - {"augment"}}
    if own.get("augment", {}) is None:
        own_keys |= {key for key in leaf_hints(HParams) if key.startswith("augment.")}
    return Stage(
        name,
        number,
        validate(HParams, values, section),
        check_value(_IMAGE_SIZE, own.get("image_size"), f"{section}.image_size"),
        frozenset(own_keys),
    )


def _section(name: str) -> str:
    return f"hparams.stages.{name}"
