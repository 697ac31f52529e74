"""Imports a Ludwig config, in its current format or in that of Ludwig 0.4."""

from collections.abc import Mapping

from tpuexp.core.errors import UserError
from tpuexp.importers.draft import Draft, Keys, flatten_config, string_value
from tpuexp.importers.ludwig.features import FEATURE_LISTS, convert_columns, convert_features
from tpuexp.importers.ludwig.hyperopt import convert_hyperopt
from tpuexp.importers.ludwig.training import convert_model, convert_split, convert_trainer
from tpuexp.typing import JsonObject

NAME = "Ludwig"
MARKER_KEYS = FEATURE_LISTS
SHAPE = "input_features and output_features"
_HIDDEN_SIZE = 256  # Ludwig's default


def convert(config: JsonObject, names: Mapping[str, str]) -> Draft:
    if names:
        raise UserError("--map is for a tuning job's parameters. Ludwig's keys need none.")
    for name in FEATURE_LISTS:
        features = config.get(name)
        if not (features and isinstance(features, list)) or set(map(type, features)) != {dict}:
            raise UserError(
                f"{name} must be a list of features, each with a name and a type:",
                "  - {name: age, type: number}",
            )
    draft = Draft(NAME, list(flatten_config(config, _is_leaf)), {"problem": {"name": "table"}})
    top = draft.section()
    draft.mark_converted(top.get("ludwig_version"))
    if string_value(top.get("model_type")) == "ecd":
        draft.mark_converted(top["model_type"])
    columns = convert_columns(config, draft)
    rules = {"combiner": convert_model(columns, draft), "trainer": convert_trainer(columns, draft)}
    convert_features(columns, draft)
    if draft.get(("model", "heads")) and not draft.get(("model", "width")):
        draft.put(("model", "width"), _HIDDEN_SIZE)  # the number of heads must divide it
    convert_split(draft)
    convert_hyperopt(rules, columns, draft)
    return draft


def _is_leaf(keys: Keys) -> bool:
    is_parameter = len(keys) == 3 and keys[:2] == ("hyperopt", "parameters")
    return is_parameter or (len(keys) > 1 and keys[-1] in ("class_weights", "fc_layers"))
