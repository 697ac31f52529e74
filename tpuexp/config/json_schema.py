"""Builds the JSON Schema of experiment files, from the entries and configs that are installed.

It checks each key by itself. What depends on the data or on several keys is left to `check`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tpuexp.catalog.feature import Feature, OutputFeature
from tpuexp.catalog.lookup import ROLES, entries
from tpuexp.config.descriptions import summary_of
from tpuexp.config.experiment import ENTRY_KINDS, GROUPS, OUT, Experiment
from tpuexp.config.features import LOSS_PREFIX, settable_hints
from tpuexp.config.hparams import Augmentation, HParams
from tpuexp.config.hydra_app import AUTO
from tpuexp.config.keys import field_hints
from tpuexp.config.options import options_of
from tpuexp.config.search import Search
from tpuexp.config.stages import IMAGE_SIZE, RUN_WIDE_KEYS
from tpuexp.config.value_schemas import (
    NULL,
    Properties,
    described,
    one_of,
    properties_of,
    section,
    shared_properties,
    value_schema,
    with_shape,
)
from tpuexp.typing import JsonObject

# Editors know this draft best.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_PARTS = {
    "problem": "What is learned: the data, its inputs and outputs, and its splits.",
    "model": "The network, or another kind of model.",
    "hparams": "The training recipe: the optimizer, the schedule, the batch size and so on.",
    "trainer": "The hardware that it trains on.",
    "search": "The sweep that -m runs.",
}
_OUT = "The folder or URL for the results. Giving the same one again resumes the job."
_DEFAULTS = "The experiments that this one builds on, or Hydra's overrides of groups."
_SWEEP = "A sweep, such as `interval(0, 0.5)` or `choice(a, b)`, or a list of choices."


def experiment_schema(config_dirs: Sequence[Path] = ()) -> JsonObject:
    keys = {kind: _entry_keys(kind) for kind in ENTRY_KINDS}
    for own in keys["problem"].values():
        by_name = {"type": "object", "additionalProperties": _reference("feature")}
        own["features"] = with_shape(own["features"], by_name)
    for own in keys["trainer"].values():
        callbacks = {"type": "array", "items": _reference("callback")}
        own["callbacks"] = with_shape(own["callbacks"], callbacks)
    hparams, search = _hparams_keys(), properties_of(Search)
    top = properties_of(Experiment, [key for key in field_hints(Experiment) if key not in GROUPS])
    swept = {kind: shared_properties(keys[kind]) for kind in ("problem", "model")}
    search["space"] = with_shape(search["space"], _space(swept | {"hparams": hparams}, top["seed"]))

    def names(group: str) -> dict[str, str]:
        return {name: text for name, (_, text) in options_of(group, config_dirs).items()}

    def a_set(group: str, own: Properties) -> JsonObject:
        choices = _choices({AUTO: "The one that the model names.", **names(group)})
        name = described(choices, f"The {group} set that these keys change.")
        return one_of(choices, section({"name": name, **own}))

    groups = {kind: _entry(kind, keys[kind], names(kind)) for kind in ENTRY_KINDS}
    groups |= {"hparams": a_set("hparams", hparams), "search": a_set("search", search)}
    properties = {
        **{name: described(one_of(groups[name], NULL), text) for name, text in _PARTS.items()},
        **top,
        "out": described(value_schema(OUT), _OUT),
        "defaults": described(
            {"type": "array", "items": {"type": ["string", "object"]}}, _DEFAULTS
        ),
        "hydra": described({"type": "object"}, "Hydra's own settings, such as a launcher's."),
    }
    definitions = {kind: _entry(kind, _entry_keys(kind)) for kind in ("callback", "loss", "metric")}
    definitions |= {"feature": _feature(), "sweep": _sweep()}
    heading = {"$schema": _DRAFT, "title": "A tpuexp experiment"}
    return {**heading, **section(properties), "definitions": definitions}


def _reference(name: str) -> JsonObject:
    return {"$ref": f"#/definitions/{name}"}


def _choices(summaries: Mapping[str, str]) -> JsonObject:
    """Editors show `enumDescriptions` beside the names that they offer."""
    if not summaries:
        return {"not": {}}
    return {"enum": list(summaries), "enumDescriptions": list(summaries.values())}


def _entry_keys(kind: str) -> dict[str, Properties]:
    return {name: properties_of(entry) for name, entry in entries(kind).items()}


def _entry(
    kind: str, keys: Mapping[str, Properties], names: Mapping[str, str] | None = None
) -> JsonObject:
    """Return the schema of an entry's name, or of a mapping with that name and the entry's keys."""
    choices = _choices(names or {name: summary_of(cls) for name, cls in entries(kind).items()})
    name = described(choices, f"The {kind} that these keys configure.")
    return one_of(choices, _by_choice("name", name, keys))


def _by_choice(key: str, choice: JsonObject, variants: Mapping[str, Properties]) -> JsonObject:
    """Return a section whose keys depend on `key`. Without that, it takes any variant's keys."""

    def names(values: list[str]) -> JsonObject:
        return {"properties": {key: {"enum": values}}, "required": [key]}

    # `key` is only allowed here, and described once below.
    cases = [
        {"if": names([name]), "then": section({key: {}, **own})} for name, own in variants.items()
    ]
    if variants:
        anything = section({key: {}, **shared_properties(variants)})
        cases.append({"if": names(list(variants)), "else": anything})
    return {"type": "object", "properties": {key: choice}} | ({"allOf": cases} if cases else {})


def _feature() -> JsonObject:
    """Only the data tells an input from an output, so a type takes the keys of both."""
    loss_keys = shared_properties(_entry_keys("loss"))
    metrics = one_of(_reference("metric"), {"type": "array", "items": _reference("metric")}, NULL)
    of_outputs = {
        "loss": described(one_of(_reference("loss"), NULL), "The loss that it is trained with."),
        "metrics": described(metrics, "Metrics to report beside those of its type."),
        **{LOSS_PREFIX + key: schema for key, schema in loss_keys.items()},
    }
    roles: dict[str, dict[str, Properties]] = {}
    summaries: dict[str, str] = {}
    for role, kind in ROLES.items():
        for name, entry in entries(kind).items():
            assert issubclass(entry, Feature)
            own = properties_of(entry, settable_hints(entry))
            own |= of_outputs if issubclass(entry, OutputFeature) else {}
            roles.setdefault(name, {})[role] = own
            summaries.setdefault(name, summary_of(entry))
    variants = {
        name: shared_properties(own) if len(own) > 1 else next(iter(own.values()))
        for name, own in roles.items()
    }
    return _by_choice("type", described(_choices(summaries), "The feature's type."), variants)


def _hparams_keys() -> Properties:
    keys = properties_of(HParams)
    options = section(shared_properties(_entry_keys("optimizer")))
    keys["optimizer_options"] = with_shape(keys["optimizer_options"], options, NULL)
    # A stage's defaults are the last stage's values, and not those of the dataclass.
    own = shared_properties({"": {name: keys[name] for name in keys if name not in RUN_WIDE_KEYS}})
    own["augment"] = with_shape(keys["augment"], value_schema(Augmentation), NULL)
    own["image_size"] = described(value_schema(IMAGE_SIZE), "The side of its images, in pixels.")
    by_name = {"type": "object", "additionalProperties": one_of(section(own), NULL)}
    named = section({"name": described({"type": "string"}, "The stage's name."), **own})
    keys["stages"] = with_shape(keys["stages"], by_name, {"type": "array", "items": named}, NULL)
    return keys


def _sweep() -> JsonObject:
    value = described({"type": ["string", "array", "number", "boolean"]}, _SWEEP)
    when = described({"type": "object"}, "The values that other keys must have for it to apply.")
    return one_of(value, {**section({"sweep": value, "when": when}), "required": ["sweep"]}, NULL)


def _space(groups: Mapping[str, Properties], seed: JsonObject) -> JsonObject:
    keys = {name: described(section(own), _PARTS[name]) for name, own in groups.items()}
    return _swept(keys | {"seed": seed})


def _swept(keys: Properties) -> JsonObject:
    """Return a section of a space, in which a key may be nested or written with dots."""
    properties: Properties = {}
    patterns: Properties = {}
    for name, schema in keys.items():
        if "properties" in schema:
            shape = _swept(schema["properties"])
            properties |= {f"{name}.{key}": own for key, own in shape["properties"].items()}
            patterns |= {f"^{name}\\.{key[1:]}": {} for key in shape["patternProperties"]}
        elif any(own.get("type") == "object" for own in schema.get("anyOf", ())):
            shape = {}  # the names below it are the user's own, such as a stage's or a column's
            patterns[f"^{name}\\."] = {}
        else:
            shape = {"allOf": [_reference("sweep")]}
        properties[name] = described(shape, schema.get("description", ""))
    return {**section(properties), "patternProperties": patterns}
