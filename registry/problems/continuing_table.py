"""Sets a table problem to read its columns as an earlier run did, whatever they look like now."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tpuexp import Features, InputFeature, OutputFeature
from tpuexp.typing import JsonObject

from ..features.scalar.binary import Binary
from ..features.scalar.regression import Regression
from ..tables.parse.columns import Conventions
from ..tables.parse.values import ColumnParser
from ..tables.schema.profile import TableProfile
from .table_source import profile_of

if TYPE_CHECKING:
    from .table import Table

_Table = TypeVar("_Table", bound="Table")


def with_earlier_types(problem: _Table, earlier: Features) -> _Table:
    profile = profile_of(problem)
    settings = problem.settings_by_feature(profile.columns)
    for name, feature in earlier.all.items():
        if name in profile.columns:
            inherited = _settings_of(feature)
            if isinstance(feature, Binary) and _has_third_class(problem, profile, earlier, name):
                inherited["type"] = "category"
            if isinstance(feature, Regression):
                inherited |= _scale_and_loss(feature, settings.get(name, {}))
            settings[name] = inherited | settings.get(name, {})
    ids = problem.id
    if ids is None and earlier.id_columns and set(earlier.id_columns) <= set(profile.columns):
        ids = list(earlier.id_columns)
    return replace(problem, features=settings, id=ids)


def _settings_of(feature: InputFeature | OutputFeature) -> JsonObject:
    """Return its type, and the settings that the run does not pass on by itself."""
    config = feature.to_config()
    # The model turns a text into its own tokens again.
    settings = {"type": "text" if feature.name == "pretrained_text" else feature.name}
    if isinstance(feature, InputFeature) and feature.is_picture:
        left_out = ("name", *feature.fitted_keys)
        settings |= {key: value for key, value in config.items() if key not in left_out}
    return settings


def _scale_and_loss(output: Regression, given: JsonObject) -> JsonObject:
    """The default metric follows these, and is chosen before the run passes its settings on."""
    settings = {key: value for key, value in output.to_config().items() if key == "transform"}
    if output.loss_config and not given.keys() & {"loss", "objective"}:
        settings["loss"] = output.loss_config
    return settings


def _has_third_class(problem: Table, profile: TableProfile, earlier: Features, name: str) -> bool:
    output = earlier.outputs[name]
    assert isinstance(output, Binary)
    is_of_table = "conventions" in earlier.notes
    parser = (
        ColumnParser.of(earlier, problem) if is_of_table else ColumnParser(problem, Conventions())
    )
    values = parser.values(profile.sample, name, "category").drop_null().unique().to_pylist()
    return bool(output.others(values))
