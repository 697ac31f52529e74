"""Finds the photos and recordings that a table's cells name, by path or by id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tpuexp
from tpuexp import UserError

from ..problems.media import MEDIA, MediaType, walk_files

_BY_TYPE = {media.type_name: media for media in MEDIA}


@dataclass(frozen=True)
class _Listing:
    """Some files, by their names without the extension."""

    by_id: dict[str, list[Path]]

    @classmethod
    def of(cls, files: Sequence[Path], media: MediaType) -> "_Listing":
        by_id = defaultdict(list)
        for file in files:
            name = file.stem if file.suffix.lower() in media.suffixes else file.name
            by_id[unicodedata.normalize("NFC", name)].append(file)
        return cls(dict(by_id))

    def find(self, name: str) -> list[Path]:
        if found := self.by_id.get(unicodedata.normalize("NFC", name)):
            return found
        # A spreadsheet or a column of integers writes 007 as 7, and pandas may write it as 7.0.
        number = re.fullmatch(r"([0-9]+)(\.0)?", name)
        return self.by_id.get(number[1].zfill(self._padded_width), []) if number else []

    @cached_property
    def _padded_width(self) -> int:
        """The length that the numbered files are padded to. With both 7 and 007, there is none."""
        numbers = [name for name in self.by_id if name.isdigit()]
        widths = {len(name) for name in numbers if name.startswith("0")}
        return min(widths) if widths == {min(map(len, numbers), default=0)} else 0


class MediaFolder:
    """The folder that a table's media are in. It lists only what an id makes it look for."""

    def __init__(self, root: Path, *, is_given: bool, finds_ids: bool) -> None:
        """The folders inside `root` are searched only if the user has given it."""
        self.root, self.is_given, self._finds_ids = root, is_given, finds_ids
        self._listings: dict[tuple[str | None, str], _Listing] = {}

    def path(self, cell: str, type_name: str) -> Path:
        """Return the file that a cell names, or else the path at which it is missing."""
        if "://" in cell:
            return tpuexp.path_or_url(cell)
        found = self.files_with_id(cell, type_name)
        if len(found) > 1:
            first, second = sorted(map(str, found))[:2]
            raise UserError(
                f"The id {cell} fits both {first} and {second}.",
                "Remove one, give a narrower problem.media_root, or put whole paths in the table.",
            )
        return found[0] if found else self.root / cell.replace("\\", "/")

    def files_with_id(self, cell: str, type_name: str) -> list[Path]:
        media = _BY_TYPE[type_name]
        folder, _, name = cell.replace("\\", "/").rpartition("/")
        if not self._finds_ids:
            return []
        if cell.lower().endswith(media.suffixes):
            if folder or not self.is_given or self._is_file(name):
                return []
            deeper = self._listing(None, media).find(name.rpartition(".")[0])
            return [file for file in deeper if file.name == name]
        found = self._listing(folder, media).find(name)
        if found or folder or not self.is_given:
            return found
        return self._listing(None, media).find(name)

    def share_found(self, cells: Sequence[str], type_name: str) -> float:
        suffixes = _BY_TYPE[type_name].suffixes

        def is_found(cell: str) -> bool:
            is_path = cell.lower().endswith(suffixes) and self._is_file(cell.replace("\\", "/"))
            return is_path or bool(self.files_with_id(cell, type_name))

        return sum(is_found(cell) for cell in cells if "://" not in cell) / max(len(cells), 1)

    def _is_file(self, name: str) -> bool:
        with suppress(OSError, ValueError):  # a cell may be too long for a path
            return not isinstance(self.root, Path) or (self.root / name).is_file()
        return False

    def has_any(self, type_name: str) -> bool:
        """Return whether an id without a folder can find a file of this type."""
        return bool(self._listing(None if self.is_given else "", _BY_TYPE[type_name]).by_id)

    def forget(self) -> None:
        """List the files anew from now on, since they may have changed."""
        self._listings = {}

    def _listing(self, folder: str | None, media: MediaType) -> _Listing:
        """List one folder under the root or, for None, all of them."""
        key = folder, media.type_name
        if key not in self._listings:
            files: list[Path] = []
            with suppress(OSError, ValueError):  # a cell may name no folder at all
                if folder is None:
                    files = [file.path for file in walk_files(self.root, media)]
                else:
                    listed = (self.root / folder).iterdir()
                    files = [file for file in listed if file.suffix.lower() in media.suffixes]
            self._listings[key] = _Listing.of(files, media)
        return self._listings[key]
