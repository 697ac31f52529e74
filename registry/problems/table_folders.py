"""Opens a folder of photos or recordings for a run that was trained from a table of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

import tpuexp
from tpuexp import Example, Features, Part, Source, UserError

from ..tables.names import abridge
from .media import MEDIA, MediaFile, contains_media, list_files, media_fingerprint

_FILES_PER_PART = 256


def open_media_folder(location: str, features: Features, *, labelled: bool) -> Source | None:
    """Return None unless the location is a folder with files of the type of an input."""
    inputs = [
        (n, m) for n, f in features.inputs.items() for m in MEDIA if f.base_type == m.type_name
    ]
    if not inputs or not contains_media(location, inputs[0][1]):
        return None
    name, media = inputs[0]
    lacking = [other for other in (features.all if labelled else features.inputs) if other != name]
    if lacking:
        raise UserError(
            f"{location} is a folder of {media.noun}, and this also needs {abridge(lacking)}.",
            f"Give a table with those columns, and add problem.media_root={location}.",
        )
    files = list_files(tpuexp.open_location(location), media)
    ids = [file.id for file in files]
    stems = [PurePosixPath(own).stem for own in ids]
    if name in features.notes.get("ids_without_extension", ()) and len(set(stems)) == len(stems):
        ids = stems
    spans = (slice(i, i + _FILES_PER_PART) for i in range(0, len(files), _FILES_PER_PART))
    parts = [Part(partial(_examples, name, ids[s], files[s]), len(ids[s])) for s in spans]
    features = replace(features, id_columns=(name,))
    description, fingerprint = f"{media.noun} in {location}", media_fingerprint(files)
    return Source(description, fingerprint, features, lambda: {"test": parts})


def _examples(name: str, ids: Sequence[str], files: Sequence[MediaFile]) -> Iterator[Example]:
    return (Example(own, {name: file.path}) for own, file in zip(ids, files, strict=True))
