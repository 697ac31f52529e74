"""Finds a target that has a tag for each token of another column, and checks that rows do."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tpuexp import ConfigError, Features, UserError
from tpuexp.typing import JsonObject

from ...features.sequence.entities import OUTSIDE, have_prefixes
from ...features.sequence.tagging import DEFAULT_LENGTH, Tags
from ...features.sequence.tokens import bracketed_items, items_of
from ..column_types import is_list
from ..parse.lists import as_lists
from .profile import TableProfile
from .roles import SchemaOverrides, base_type_of

TOKEN_TYPES = ("tokens", "pretrained_tokens")
_TAG_NAME = re.compile(r"(?i)(?<![a-z])(tags?|labels|ner|[ux]?pos|slots?|entities)(?![a-z])")
_ROWS_TRIED = 300
_PAIRED_SHARE = 0.9
_LONGEST_DEFAULT = 512


@dataclass(frozen=True)
class _Lists:
    """The first rows of a column, as lists. A missing cell is None."""

    separator: str
    rows: list[list[str] | None]

    @classmethod
    def of(
        cls, profile: TableProfile, name: str, given: JsonObject, count: int | None = _ROWS_TRIED
    ) -> "_Lists":
        cells = profile.sample.text(name)[:count]
        if cells.type != pa.string():
            return cls("list", [None] * len(cells))
        listed = (cells if is_list(profile.types.get(name)) else as_lists(cells)).to_pylist()
        are_lists = [bracketed_items(cell) is not None for cell in listed if cell]
        is_list_column = sum(are_lists) >= _PAIRED_SHARE * len(are_lists)
        separator = str(given.get("separator", "list" if is_list_column else "space"))
        texts = listed if separator == "list" else cells.to_pylist()
        return cls(separator, [items_of(text, separator) if text else None for text in texts])

    @property
    def items(self) -> set[str]:
        return {item for row in self.rows for item in row or ()}

    @property
    def longest(self) -> int:
        return max(len(row or ()) for row in self.rows)

    def is_paired_with(self, tags: "_Lists") -> bool:
        pairs = zip(self.rows, tags.rows, strict=True)
        return bool(np.mean([len(a or ()) == len(b) for a, b in pairs if b]) >= _PAIRED_SHARE)


def with_tags(overrides: SchemaOverrides, profile: TableProfile) -> SchemaOverrides:
    """Return the overrides with the types of each target of tags, and of its tokens."""
    given, found = overrides.settings, dict[str, JsonObject]()
    excluded = {*overrides.outputs, *overrides.ignored, *(overrides.ids or ())}
    free = [name for name in overrides.inputs or profile.columns if name not in excluded]
    unused: dict[str, str] = {}
    for target in overrides.outputs:
        own = given.get(target, {})
        is_declared = "type" in own and base_type_of("output", own) == "tags"
        if "type" in own and not is_declared:
            continue
        tags = _Lists.of(profile, target, own)
        if not (is_declared or _look_like_tags(target, tags)) or not tags.longest:
            continue
        columns = {name: _Lists.of(profile, name, given.get(name, {})) for name in free}
        paired = [name for name in free if columns[name].is_paired_with(tags)]
        tokens = _tokens_among(paired, columns, given)
        if tokens is None:
            if is_declared or have_prefixes(tags.items):
                raise ConfigError(
                    f"{target} holds tags, but no input has as many tokens in each row.",
                    "Give the tokens as a list, or with a space between each two.",
                    f"To generate it instead, set problem.features.{target}.type=sequence.",
                )
            continue
        longest = _Lists.of(profile, tokens, given.get(tokens, {}), None).longest
        default = min(max(DEFAULT_LENGTH, -(-longest // 32) * 32), _LONGEST_DEFAULT)
        length = given.get(tokens, {}).get("length", own.get("length", default))
        names = set(own.get("names") or _Lists.of(profile, target, own, None).items)
        entities = OUTSIDE in names or have_prefixes(names)
        found[tokens] = {"type": "tokens", "separator": columns[tokens].separator, "length": length}
        found[target] = {"type": "tags", "separator": tags.separator, "length": length}
        found[target]["entities"] = entities
        if overrides.inputs is None:
            others = [name for name in paired if name != tokens and name not in given]
            unused |= dict.fromkeys(others, "another label of each token")
    typed = {name: settings | given.get(name, {}) for name, settings in found.items()}
    return replace(overrides, settings={**given, **typed}, unused=unused)


def _look_like_tags(name: str, tags: _Lists) -> bool:
    """Lists of one length, like two-word classes, pair with other columns by chance."""
    lengths = {len(row) for row in tags.rows if row}
    if have_prefixes(tags.items) and OUTSIDE in tags.items and tags.longest > 1:
        return True
    return len(lengths) > 2 and bool(_TAG_NAME.search(name))


def _tokens_among(
    paired: list[str], columns: Mapping[str, _Lists], given: Mapping[str, JsonObject]
) -> str | None:
    """Return the column that is declared as tokens, or else the one with the most words."""
    types = {n: base_type_of("input", given[n]) for n in columns if "type" in given.get(n, {})}
    declared = [name for name, kind in types.items() if kind == "tokens"]
    candidates = declared or [name for name in paired if name not in types]
    return max(candidates, key=lambda name: len(columns[name].items), default=None)


def check_tag_counts(
    features: Features, values: Mapping[str, pa.Array], locate: Callable[[int], str]
) -> None:
    """Refuse a row with more or fewer tags than tokens, which would shift all the later ones."""
    inputs = [name for name, feature in features.inputs.items() if feature.is_one_of(TOKEN_TYPES)]
    for name, output in features.outputs.items():
        if not (inputs and name in values and isinstance(output, Tags)):
            continue
        separator = getattr(features.inputs[inputs[0]], "separator", "list")
        pairs = zip(values[inputs[0]].to_pylist(), values[name].to_pylist(), strict=True)
        for row, (sentence, cell) in enumerate(pairs):
            tokens, tags = items_of(sentence, separator), items_of(cell, output.separator)
            if cell is not None and len(tokens) != (count := sum(map(bool, tags))):
                raise UserError(
                    f"At {locate(row)}, {inputs[0]} has {len(tokens)} tokens and {name} has "
                    f"{count} tags.",
                    "Give each token one tag.",
                )
