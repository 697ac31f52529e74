"""Infers a schema from a sample of records, for `tpuexp init`."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tpuexp import UserError, notify
from tpuexp.typing import JsonObject

from ..features.audio.audio import rate_for
from ..features.image.image import DEFAULT_SIZE
from ..features.vocabulary import as_text
from ..problems.media import MEDIA
from .files import Record, Values, format_names, require_keys, sample_records
from .sources import is_binary

_RECORDS_SAMPLED = 2000
_MAX_CLASSES = 20
ID_KEY = re.compile(r"(.*[/_])?(id|idx|uid|uuid|key|file_?name)", re.IGNORECASE)
_CLASS_KEY = re.compile(r"(.*[/_])?(label|class|category|id)s?", re.IGNORECASE)
_METADATA_KEY = re.compile(r"(.*/)?(height|width|depth|channels|format|colorspace)", re.IGNORECASE)


def are_tfrecords(files: Sequence[Path]) -> bool:
    try:
        return bool(next(sample_records(files)))
    except UserError:
        if ".tfrec" in files[0].name.lower():
            raise
        return False


def infer_schema(
    files: Sequence[Path],
    location: str,
    targets: list[str],
    ids: list[str] | None,
    given: Mapping[str, JsonObject],
) -> JsonObject:
    """Return the keys `target`, `id` and `features`, keeping whatever the user has given."""
    require_keys(files, [*targets, *(ids or ()), *given], location)
    records = list(sample_records(files, _RECORDS_SAMPLED))
    keys = sorted({key for record in records for key in record} | {*targets, *given})
    targets = targets or _likely_target(keys)
    if ids is None:
        named = [key for key in keys if ID_KEY.fullmatch(key) and key not in (*targets, *given)]
        ids = [key for key in named if len(set(_column(records, key))) == len(records)][:1]
    schema, unused = {}, []
    for key in sorted(keys, key=lambda key: key in targets):
        if key in ids:
            continue
        lists = [record[key] for record in records if record.get(key)]
        guess, own = _infer_type(key, lists, is_output=key in targets), given.get(key, {})
        if key in targets or key in given:
            schema[key] = with_user_settings(guess, own)
        elif reason := _why_unused(key, guess, records, targets):
            unused.append(f"{key} ({reason})")
        else:
            schema[key] = guess
    if unused:
        notify(f"Left out: {format_names(unused)}")
    return {"target": targets if len(targets) > 1 else targets[0], "id": ids, "features": schema}


def with_user_settings(inferred: JsonObject, given: JsonObject) -> JsonObject:
    """Lay the user's settings over the inferred ones. With another type, they replace them."""
    is_same_type = given.get("type", inferred.get("type")) == inferred.get("type")
    return inferred | given if is_same_type else given


def _likely_target(keys: list[str]) -> list[str]:
    named = [key for key in keys if re.fullmatch(r"(?i)(.*/)?(label|class|target)", key)]
    if len(named) != 1:
        raise UserError(
            "Name the key to predict with --target.", f"The keys are {format_names(keys)}."
        )
    notify(f"The key {named[0]} is the target. --target names another.")
    return named


def _column(records: list[Record], key: str) -> list[tuple[object, ...]]:
    return [tuple(record.get(key, ())) for record in records]


def _why_unused(
    key: str, guess: JsonObject, records: list[Record], targets: list[str]
) -> str | None:
    column = _column(records, key)
    distinct = len(set(column))
    if not guess:
        return "binary data" if any(column) else "always empty"
    if distinct == 1 and len(records) > 1:
        return "always the same"
    if _METADATA_KEY.fullmatch(key) and any(map(_media_type, records[0].values())):
        return "describes a file"
    if ID_KEY.fullmatch(key) and distinct == len(records):
        return "an id"
    for target in targets:
        labels = _column(records, target)
        is_one_to_one = distinct == len(set(labels)) == len(set(zip(column, labels, strict=True)))
        if is_one_to_one and 2 * distinct <= len(records):  # else it may be so by chance
            return f"{target} by another name"
    return None


def _infer_type(key: str, lists: list[Values], *, is_output: bool) -> JsonObject:
    """Return a feature's settings from its values in each record, or {} if no type fits."""
    if not lists:
        return {}
    values = [value for own in lists for value in own]
    if max(map(len, lists)) > 1:
        return {} if any(map(is_binary, values)) else _infer_list_type(key, lists)
    if (media := _media_type(values)) == "image":
        return _image(values[0])
    if media == "audio":
        return {"type": "audio", "sample_rate": rate_for(values)}
    if any(map(is_binary, values)):
        return {}
    distinct = len(set(values))
    if isinstance(values[0], float):
        return {"type": "binary" if set(values) == {0, 1} else "number"}
    if distinct == 2:
        return {"type": "binary"}
    if isinstance(values[0], int):
        is_few = is_output and distinct <= min(_MAX_CLASSES, len(values) / 2)
        return {"type": "category" if is_few or _CLASS_KEY.fullmatch(key) else "number"}
    texts = list(map(as_text, values))
    if not is_output and all(re.match(r"\d{4}-\d\d-\d\d($|[T ]\d)", text) for text in texts):
        return {"type": "date"}
    is_prose = 2 * distinct > len(texts) and 2 * sum(" " in text for text in texts) > len(texts)
    return {"type": "text" if is_prose else "category"}


def _infer_list_type(key: str, lists: list[Values]) -> JsonObject:
    kind, lengths = type(lists[0][0]), set(map(len, lists))
    if kind is float or (kind is int and len(lengths) == 1 and not _CLASS_KEY.fullmatch(key)):
        if len(lengths) > 1:
            return {"type": "timeseries"}
        return {"type": "vector", "size": max(lengths)}
    return {"type": "set" if all(len(set(own)) == len(own) for own in lists) else "sequence"}


def _media_type(values: Values) -> str | None:
    if not values or not is_binary(values[0]):
        return None
    return next((media.type_name for media in MEDIA if media.signature.match(values[0])), None)


def _image(content: bytes) -> JsonObject:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content)) as image:
            return {"type": "image", "size": min(max(*image.size, 4), DEFAULT_SIZE)}
    except (OSError, Image.DecompressionBombError):
        return {"type": "image", "size": DEFAULT_SIZE}
