"""Finds the columns whose cells name photos or recordings without an extension, as ids do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import ConfigError

from ..media_files import MediaFolder
from ..options import ReadOptions
from ..parse.values import MEDIA_TYPES
from .inference import ColumnSample, has_id_name
from .profile import TableProfile
from .roles import SchemaOverrides, base_type_of

_CELLS_TRIED = 300
_CLEAR_SHARE = 0.9


@dataclass(frozen=True)
class _Match:
    column: str
    distinct: int
    share: float
    is_counter: bool
    """Whether its cells are plain numbers, which fit numbered files by chance too."""

    @property
    def files(self) -> float:
        return self.distinct * self.share


def with_media_ids(
    overrides: SchemaOverrides, profile: TableProfile, options: ReadOptions, folder: MediaFolder
) -> SchemaOverrides:
    """Return the overrides with a type for each column that names media by id."""
    excluded = {*overrides.outputs, *overrides.ignored}
    usable = [name for name in overrides.inputs or profile.columns if name not in excluded]
    given = {n: base_type_of("input", s) for n, s in overrides.settings.items() if "type" in s}
    untyped = [name for name in usable if name not in given]
    is_beside_media = isinstance(folder.root, Path) and not folder.is_given
    is_beside_media = is_beside_media and any(map(folder.has_any, MEDIA_TYPES))
    named_like_ids = [name for name in untyped if has_id_name(name)]
    looked_at = untyped if folder.is_given or is_beside_media else named_like_ids
    media = [name for name in usable if given.get(name) in MEDIA_TYPES]
    media += [name for name in looked_at if ColumnSample(profile, name, options).media_type()]
    # Beside a column of paths, an id that fits the same files must not bring them in twice.
    is_searched = not media and (folder.is_given or is_beside_media)
    found = _naming_files(profile, folder, untyped) if is_searched else {}
    is_narrowed = overrides.inputs or overrides.ignored or given
    if folder.is_given and not (media or found or is_narrowed):
        raise ConfigError(
            f"No column names the photos or recordings in {folder.root}.",
            "A cell must be a file's path from there, with or without its extension.",
            key="problem.media_root",
        )

    def is_id(name: str) -> bool:
        is_text = profile.sample.text(name).type == pa.string()
        has_paths = ColumnSample(profile, name, options).media_type()
        return is_text and (has_id_name(name) or not has_paths or name in (overrides.ids or ()))

    typed = {n: {"type": kind, **overrides.settings.get(n, {})} for n, kind in found.items()}
    ids = [*filter(is_id, media), *found]
    return replace(overrides, settings={**overrides.settings, **typed}, media_ids=ids)


def _naming_files(
    profile: TableProfile, folder: MediaFolder, candidates: Sequence[str]
) -> dict[str, str]:
    """Return the type of each of the candidates whose cells name files in the folder."""
    types: dict[str, str] = {}
    for kind in filter(folder.has_any, MEDIA_TYPES):
        tried = (_match(profile, folder, n, kind) for n in candidates if n not in types)
        matches = [match for match in tried if match]
        chosen = [match for match in matches if not match.is_counter] or _best(matches, kind)
        types |= {match.column: kind for match in chosen}
    return types


def _match(profile: TableProfile, folder: MediaFolder, name: str, kind: str) -> _Match | None:
    cells = profile.sample.text(name).drop_null()
    if cells.type != pa.string() or not len(cells):
        return None
    distinct = pc.unique(cells)
    is_counter = not pc.match_substring_regex(distinct, r"^(0|[1-9]\d*)(\.0)?$").false_count
    repeats = 2 * len(distinct) < len(cells)
    needs_id_name = repeats and (is_counter or not folder.is_given)
    if needs_id_name and not has_id_name(name):
        return None
    tried = distinct.to_pylist()[:: len(distinct) // _CELLS_TRIED + 1]
    share = sum(bool(folder.files_with_id(cell, kind)) for cell in tried) / len(tried)
    # Files that merely lie beside the table must fit better than those that the user points to.
    is_enough = share >= (0.5 if folder.is_given else _CLEAR_SHARE)
    return _Match(name, len(distinct), share, is_counter) if is_enough else None


def _best(counters: list[_Match], kind: str) -> list[_Match]:
    """Take the column that names the most files, and refuse to guess between two."""
    ranked = sorted(counters, key=lambda match: -match.files)
    if len(ranked) > 1 and ranked[1].files >= _CLEAR_SHARE * ranked[0].files:
        first, second = ranked[0].column, ranked[1].column
        raise ConfigError(
            f"The numbers in both {first} and {second} fit the names of {kind} files.",
            f"Say which column names them, as in problem.features.{first}.type={kind}.",
        )
    return ranked[:1]
