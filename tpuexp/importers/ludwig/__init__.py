"""Imports a Ludwig config, of today's shape or that of 0.4."""

from collections.abc import Mapping
from typing import Any

from tpuexp.core.errors import UserError
from tpuexp.importers.draft import Draft
from tpuexp.importers.ludwig.columns import FEATURE_LISTS, declare_columns
from tpuexp.importers.ludwig.features import carry_features
from tpuexp.importers.ludwig.hyperopt import carry_hyperopt
from tpuexp.importers.ludwig.training import carry_model, carry_split, carry_trainer
from tpuexp.importers.settings import Keys, below, settings_of, word_of

__all__ = ["FEATURE_LISTS", "NAME", "convert"]

NAME = "Ludwig"
_HIDDEN_SIZE = 256


def convert(config: dict[str, Any], names: Mapping[str, str]) -> Draft:
    if names:
        raise UserError("--map is for a tuning job's parameters. Ludwig's keys need none.")
    for name in FEATURE_LISTS:
        features = config.get(name)
        if not (features and isinstance(features, list)) or set(map(type, features)) != {dict}:
            raise UserError(
                f"{name} must be a list of features, each with a name and a type:",
                "  - {name: age, type: number}",
            )
    draft = Draft(NAME, list(settings_of(config, _is_whole)), {"problem": {"name": "table"}})
    top = below(draft.settings)
    draft.carry(top.get("ludwig_version"))
    if word_of(top.get("model_type")) == "ecd":
        draft.carry(top["model_type"])
    columns = declare_columns(config, draft)
    rules = {"combiner": carry_model(columns, draft), "trainer": carry_trainer(columns, draft)}
    carry_features(columns, draft)
    if draft.get(("model", "heads")) and not draft.get(("model", "width")):
        draft.put(("model", "width"), _HIDDEN_SIZE)  # which the heads were chosen to divide
    carry_split(draft)
    carry_hyperopt(rules, columns, draft)
    return draft


def _is_whole(keys: Keys) -> bool:
    is_parameter = len(keys) == 3 and keys[:2] == ("hyperopt", "parameters")
    return is_parameter or (len(keys) > 1 and keys[-1] in ("class_weights", "fc_layers"))
