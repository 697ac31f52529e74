"""Chooses the folder with a table's photos or recordings, where each split has its own.

Competitions put train.csv beside train/ or train_images/, and may number each folder from 0.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

import tpuexp
from tpuexp import UserError

from .media_files import MediaFolder
from .names import ID_NAME
from .options import ReadOptions
from .parse.values import MEDIA_TYPES
from .schema.profile import TableProfile

_SAMPLE_SUBMISSION = re.compile(r"(?i)sample[\W_]?sub|submission[\W_]?format")
_WORDS = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?"}
_CELLS_TRIED = 100
_MAX_ENTRIES = 200  # a folder with more holds the files, and not the splits' folders


def is_sample_submission(name: str) -> bool:
    return bool(_SAMPLE_SUBMISSION.search(name.replace("\\", "/").rpartition("/")[2]))


def media_folder(
    profile: TableProfile,
    options: ReadOptions,
    root: str | None,
    split: str = "",
    columns: Sequence[str] | None = None,
    *,
    has_labels: bool = True,
) -> MediaFolder:
    """`split` is the table's, unless its name says otherwise. `columns` name the files."""
    top = tpuexp.open_location(root) if root else profile.files[0].path.parent
    given = MediaFolder(top, is_given=bool(root), finds_ids=options.data_rules >= 2)
    if options.data_rules < 2 or "://" in str(top) or columns == []:
        return given
    name = profile.files[0].name
    split = "test" if is_sample_submission(name) else _split_in(name) or split
    inside, beside = _split_folders(top), _siblings(top) if root else []
    if not (inside or beside):
        return given
    cells = _cells(profile, columns, is_given=bool(root))

    def share(folder: MediaFolder) -> float:
        return max((folder.share_found(c, kind) for c in cells for kind in MEDIA_TYPES), default=0)

    enough = 0.5 if root or columns else 0.9
    if share(MediaFolder(top, is_given=bool(beside), finds_ids=True)) >= enough:
        # Both may have these ids. Rows with labels may have been held out of the training table.
        inside, beside = [], [] if has_labels else [f for f in beside if _split_in(f.name) == split]
    own = [folder for folder in (*inside, *beside) if _split_in(folder.name) == split]
    for folders in (own, [folder for folder in (*inside, *beside) if folder not in own]):
        candidates = (MediaFolder(folder, is_given=True, finds_ids=True) for folder in folders)
        fitting = [folder for folder in candidates if share(folder) >= enough]
        if len(fitting) > 1:
            raise UserError(
                f"Both {fitting[0].root} and {fitting[1].root} have the files that {name} names.",
                "Give the right one as problem.media_root=FOLDER.",
            )
        if fitting:
            return fitting[0]
    return given


def _split_in(name: str) -> str:
    found = [s for s, word in _WORDS.items() if re.search(f"(?i)(?<![a-z])({word})(?![a-z])", name)]
    return found[0] if len(found) == 1 else ""


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError):
        entries = [entry for _, entry in zip(range(_MAX_ENTRIES), folder.iterdir(), strict=False)]
        return sorted(entry for entry in entries if entry.is_dir() and entry.name[0] != ".")
    return []


def _split_folders(top: Path) -> list[Path]:
    """Return folders such as train, or if there are none, those such as images/train."""
    children = _subfolders(top)
    named = [child for child in children if _split_in(child.name)]
    return named or [f for child in children for f in _subfolders(child) if _split_in(f.name)]


def _siblings(folder: Path) -> list[Path]:
    """For train_images, return folders such as test_images."""

    def rest_of(path: Path) -> str:
        return re.sub("(?i)" + "|".join(_WORDS.values()), "", path.name)

    others = [f for f in _subfolders(folder.parent) if f != folder and _split_in(f.name)]
    return [f for f in others if _split_in(folder.name) and rest_of(f) == rest_of(folder)]


def _cells(
    profile: TableProfile, columns: Sequence[str] | None, *, is_given: bool
) -> list[list[str]]:
    """Return some values of each column that may name files. Plain numbers fit by chance."""
    found = []
    for name in profile.columns if columns is None else columns:
        has_words = profile.stats[name].non_numbers is None
        is_tried = columns or is_given or has_words or ID_NAME.search(name)
        if is_tried and (cells := profile.sample.text(name)).type == pa.string():
            distinct = cells.drop_null().unique()
            if columns or 2 * len(distinct) >= len(cells) or ID_NAME.search(name):
                found.append(distinct.to_pylist()[:: len(distinct) // _CELLS_TRIED + 1])
    return found
