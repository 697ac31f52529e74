"""Converts Ludwig's features to table columns, and renames their 0.4 keys to the current ones."""

from dataclasses import dataclass

from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.core.errors import UserError
from tpuexp.importers.draft import Draft, Key, Unsupported
from tpuexp.importers.settings import Setting, settings_under, string_value
from tpuexp.typing import JsonObject

FEATURE_LISTS = ("input_features", "output_features")

_OLD_TYPES = {"numerical": "number"}
_NEAR_TYPES = {"bag": "set"}
# In 0.4, any other key of a feature belongs to its encoder or decoder.
_OWN_KEYS = {"name", "type", "column", "active", "preprocessing", "encoder", "decoder", "loss"}
_OLD_NAMES = {
    "encoder": "encoder.type",
    "decoder": "decoder.type",
    "loss": "loss.type",
    "weight": "loss.weight",
    "preprocessing.sequence_length_limit": "preprocessing.max_sequence_length",
}
_OUTPUT_SECTIONS = ("decoder", "loss")


@dataclass(frozen=True)
class Column:
    name: str
    feature: str
    """Ludwig's name for it, by which other sections of the config refer to it."""
    type: str
    ludwig_type: str
    is_output: bool
    given: dict[str, Setting]
    """Its settings by their current keys, including the defaults for its type."""

    @property
    def section(self) -> Key:
        return "problem", "features", self.name

    def current_key(self, key: str) -> str:
        return _current_key(key, self.is_output, string_value(self.given.get("encoder.level")))


def current_type(name: str) -> str:
    return _OLD_TYPES.get(name, name)


def convert_columns(config: JsonObject, draft: Draft) -> list[Column]:
    """Set the problem's targets, inputs and feature types, and return the columns."""
    columns: dict[str, Column] = {}
    shared = [setting for setting in draft.settings if setting.keys[0] not in FEATURE_LISTS]
    for listing, key in (("output_features", "target"), ("input_features", "inputs")):
        own_settings: list[list[Setting]] = [[] for _ in config[listing]]
        for setting in draft.settings:
            if setting.keys[0] == listing:
                own_settings[int(setting.keys[1])].append(setting)
        names, reason = [], "none is active"
        for index, settings in enumerate(own_settings):
            own = settings_under(settings, listing, index)
            if "active" in own and own["active"].value is False:
                draft.mark_converted(*own.values())
                continue
            try:
                column = _parse_column(own, f"{listing}[{index}]", key == "target", shared)
                if column.name in columns:
                    raise Unsupported("a column can be only one feature")
            except Unsupported as error:
                reason = str(error)
                draft.reasons |= dict.fromkeys(own.values(), reason)
                continue
            columns[column.name] = column
            names.append(column.name)
            draft.mark_converted(*(own.get(name) for name in ("name", "type", "column", "active")))
            if column.type != column.ludwig_type:
                draft.changes[own["type"]] = f"the nearest is {column.type}"
        if not names:
            raise UserError(f"None of the {listing} can be carried over: {reason}.")
        draft.put(("problem", key), names)
    for column in columns.values():
        draft.put((*column.section, "type"), column.type)
    return list(columns.values())


def _parse_column(
    own: dict[str, Setting], place: str, is_output: bool, shared: list[Setting]
) -> Column:
    feature = _required_name(own, "name", place)
    ludwig_type = current_type(_required_name(own, "type", place))
    kind = OUTPUT if is_output else INPUT
    if (type_name := _NEAR_TYPES.get(ludwig_type, ludwig_type)) not in entries(kind):
        raise Unsupported(f"there is no {kind} {ludwig_type}")
    has_column = "column" in own and own["column"].value is not None
    name = _required_name(own, "column", place) if has_column else feature
    level = string_value(own.get("level"))
    given = _type_defaults(ludwig_type, is_output, shared) | own
    given = {_current_key(key, is_output, level): setting for key, setting in given.items()}
    return Column(name, feature, type_name, ludwig_type, is_output, given)


def _required_name(own: dict[str, Setting], key: str, place: str) -> str:
    value = own[key].value if key in own else None
    if type(value) not in (str, int) or value == "":
        raise UserError(f"{place} needs a {key}. Quote it, so that YAML reads it as text.")
    return str(value)


def _type_defaults(ludwig_type: str, is_output: bool, shared: list[Setting]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name in (ludwig_type, *(old for old, new in _OLD_TYPES.items() if new == ludwig_type)):
        old = settings_under(shared, "preprocessing", name)
        found |= {f"preprocessing.{key}": setting for key, setting in old.items()}
        found |= settings_under(shared, "defaults", name)
    other_role = ("encoder",) if is_output else _OUTPUT_SECTIONS
    return {key: setting for key, setting in found.items() if not key.startswith(other_role)}


def _current_key(key: str, is_output: bool, level: str | None) -> str:
    # 0.4 has each key of a text feature twice, as in word_most_common and char_most_common.
    key = key.replace(f"preprocessing.{level or 'word'}_", "preprocessing.")
    key = _OLD_NAMES.get(key, key)
    if key.partition(".")[0] in _OWN_KEYS:
        return key
    if key == "level":
        return "encoder.level"
    return f"{'decoder' if is_output else 'encoder'}.{key}"
