"""Drafts a schema from a sample of records, for `tpuexp init`."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tpuexp import UserError, notify

from ..features.audio.audio import rate_for
from ..features.image.image import DEFAULT_SIZE
from ..features.vocabulary import as_text
from ..problems.media import MEDIA
from .files import Record, require_keys, sample, shown
from .sources import is_binary

Settings = dict[str, Any]

_RECORDS = 2000
_MOST_CLASSES = 20
ID_KEY = re.compile(r"(.*[/_])?(id|idx|uid|uuid|key|file_?name)", re.IGNORECASE)
_CLASS = re.compile(r"(.*[/_])?(label|class|category|id)s?", re.IGNORECASE)
_ABOUT_A_FILE = re.compile(r"(.*/)?(height|width|depth|channels|format|colorspace)", re.IGNORECASE)


def holds_records(files: Sequence[Path]) -> bool:
    try:
        return bool(next(sample(files)))
    except UserError:
        if ".tfrec" in files[0].name.lower():
            raise
        return False


def drafted(
    files: Sequence[Path],
    location: str,
    targets: list[str],
    ids: list[str] | None,
    given: Mapping[str, Settings],
) -> Settings:
    """The keys `target`, `id` and `features`. What the user has given stands."""
    require_keys(files, [*targets, *(ids or ()), *given], location)
    records = list(sample(files, _RECORDS))
    keys = sorted({key for record in records for key in record} | {*targets, *given})
    targets = targets or _likely_target(keys)
    if ids is None:
        named = [key for key in keys if ID_KEY.fullmatch(key) and key not in (*targets, *given)]
        ids = [key for key in named if len(set(_cells(records, key))) == len(records)][:1]
    schema, unused = {}, []
    for key in sorted(keys, key=lambda key: key in targets):
        if key in ids:
            continue
        lists = [record[key] for record in records if record.get(key)]
        guess, own = _guessed(key, lists, is_output=key in targets), given.get(key, {})
        if key in targets or key in given:
            is_same = own.get("type", guess.get("type")) == guess.get("type")
            schema[key] = guess | own if is_same else own
        elif reason := _why_unused(key, guess, records, targets):
            unused.append(f"{key} ({reason})")
        else:
            schema[key] = guess
    if unused:
        notify(f"Left out: {shown(unused)}")
    return {"target": targets if len(targets) > 1 else targets[0], "id": ids, "features": schema}


def _likely_target(keys: list[str]) -> list[str]:
    named = [key for key in keys if re.fullmatch(r"(?i)(.*/)?(label|class|target)", key)]
    if len(named) != 1:
        raise UserError("Name the key to predict with --target.", f"The keys are {shown(keys)}.")
    notify(f"The key {named[0]} is the target. --target names another.")
    return named


def _cells(records: list[Record], key: str) -> list[tuple[Any, ...]]:
    return [tuple(record.get(key, ())) for record in records]


def _why_unused(key: str, guess: Settings, records: list[Record], targets: list[str]) -> str | None:
    cells = _cells(records, key)
    different = len(set(cells))
    if not guess:
        return "binary data" if any(cells) else "always empty"
    if different == 1 and len(records) > 1:
        return "always the same"
    if _ABOUT_A_FILE.fullmatch(key) and any(map(_medium, records[0].values())):
        return "describes a file"
    if ID_KEY.fullmatch(key) and different == len(records):
        return "an id"
    for target in targets if 2 * different <= len(records) else ():
        labels = _cells(records, target)
        if different == len(set(labels)) == len(set(zip(cells, labels, strict=True))):
            return f"{target} by another name"
    return None


def _guessed(key: str, lists: list[list[Any]], *, is_output: bool) -> Settings:
    """Empty if no type fits."""
    if not lists:
        return {}
    values = [value for own in lists for value in own]
    if max(map(len, lists)) > 1:
        return {} if any(map(is_binary, values)) else _of_lists(key, lists)
    if (medium := _medium(values)) == "image":
        return _image(values[0])
    if medium == "audio":
        return {"type": "audio", "sample_rate": rate_for(values)}
    if any(map(is_binary, values)):
        return {}
    different = len(set(values))
    if isinstance(values[0], float):
        return {"type": "binary" if set(values) == {0, 1} else "number"}
    if different == 2:
        return {"type": "binary"}
    if isinstance(values[0], int):
        is_few = is_output and different <= min(_MOST_CLASSES, len(values) / 2)
        return {"type": "category" if is_few or _CLASS.fullmatch(key) else "number"}
    texts = list(map(as_text, values))
    if not is_output and all(re.match(r"\d{4}-\d\d-\d\d($|[T ]\d)", text) for text in texts):
        return {"type": "date"}
    is_prose = 2 * different > len(texts) and 2 * sum(" " in text for text in texts) > len(texts)
    return {"type": "text" if is_prose else "category"}


def _of_lists(key: str, lists: list[list[Any]]) -> Settings:
    kind, lengths = type(lists[0][0]), set(map(len, lists))
    if kind is float or (kind is int and len(lengths) == 1 and not _CLASS.fullmatch(key)):
        return (
            {"type": "vector", "size": max(lengths)}
            if len(lengths) == 1
            else {"type": "timeseries"}
        )
    return {"type": "set" if all(len(set(own)) == len(own) for own in lists) else "sequence"}


def _medium(values: list[Any]) -> str | None:
    if not values or not is_binary(values[0]):
        return None
    return next((medium.type_name for medium in MEDIA if medium.signature.match(values[0])), None)


def _image(content: bytes) -> Settings:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(content)) as image:
            return {"type": "image", "size": min(max(*image.size, 4), DEFAULT_SIZE)}
    except (OSError, Image.DecompressionBombError):
        return {"type": "image", "size": DEFAULT_SIZE}
