"""Finds the photos under a folder, and turns them into a source's parts."""

import hashlib
import os
import stat
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import tpuexp
from tpuexp import ConfigError, Example, Features, Part, Source, UserError

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
}
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_RAW_SUFFIXES = {".dng", ".cr2", ".nef", ".arw", ".pef"}  # TIFF inside, but only a thumbnail reads
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_PHOTOS_A_SHARD = 256


@dataclass(frozen=True)
class Photo:
    path: Path
    id: str
    """Its path from the folder that the user gave."""
    folders: tuple[str, ...]
    """Those that it lies in, outermost first, that no one has accounted for yet."""
    stamp: tuple[int, float]

    def inside(self) -> "Photo":
        return replace(self, folders=self.folders[1:])

    @property
    def label(self) -> str | None:
        return self.folders[0] if self.folders else None


def list_photos(root: Path) -> list[Photo]:
    """In an order that is the same on every machine."""
    if not root.is_dir():
        found = [_photo(root, (root.name,), root.stat())]
    else:
        found = list(_walk(root, (), frozenset()))
    photos = [photo for photo in found if photo]
    if not photos:
        raise UserError(
            f"There are no photos in {root}.",
            "Give a folder, zip or tar that has a folder of photos for each class.",
            "For the TFRecords of Petals to the Metal, use problem=flowers.",
        )
    return sorted(photos, key=lambda photo: unicodedata.normalize("NFC", photo.id))


def unwrapped(photos: list[Photo]) -> list[Photo]:
    """Step into a folder that only wraps the others, as an archive's top folder does."""
    while True:
        nested = [photo for photo in photos if photo.folders]
        if len({photo.label for photo in nested}) != 1 or all(len(p.folders) < 2 for p in nested):
            return photos
        photos = [photo.inside() for photo in photos]


def fingerprint(photos: Sequence[Photo]) -> str:
    listing = [(str(photo.path), photo.stamp) for photo in photos]
    # Installing the HEIC reader makes photos usable that were skipped.
    reads_heic = "pi_heif" in sys.modules or find_spec("pi_heif") is not None
    return hashlib.sha256(ascii((listing, reads_heic)).encode()).hexdigest()


def as_parts(photos: Sequence[Photo], *, labelled: bool = True) -> list[Part]:
    chunks = (photos[i : i + _PHOTOS_A_SHARD] for i in range(0, len(photos), _PHOTOS_A_SHARD))
    return [Part(partial(_examples, chunk, labelled), len(chunk)) for chunk in chunks]


def in_class_folders(photos: list[Photo], where: object) -> list[Photo]:
    if loose := [photo.id for photo in photos if not photo.label]:
        if len(loose) == len(photos):
            raise UserError(
                f"The photos in {where} have no classes.",
                "Put them in one folder for each class, such as roses/1.jpg and tulips/2.jpg.",
            )
        tpuexp.notify(
            f"Passed over {len(loose):,} outside any class folder, such as {loose[0]}", warning=True
        )
    return [photo for photo in photos if photo.label]


def open_new_photos(location: str, features: Features, *, labelled: bool) -> Source:
    photos = list_photos(tpuexp.open_location(location))
    if labelled:
        known = features.outputs["label"].positions  # type: ignore[attr-defined]
        if not any(photo.label in known for photo in photos):
            photos = unwrapped(photos)
        photos = in_class_folders(photos, location)
        for photo in photos:
            if photo.label not in known and len(photo.folders) > 1 and photo.folders[1] in known:
                raise UserError(
                    f"The classes in {location} lie one folder further down.",
                    f"Give the folder to score, such as {location.rstrip('/')}/{photos[-1].label}.",
                )
            if photo.label not in known:
                raise ConfigError.unknown("class folder", str(photo.label), known)
    parts = {"test": as_parts(photos, labelled=labelled)}
    return Source(
        f"photos in {location}", f"{fingerprint(photos)} {labelled}", features, lambda: parts
    )


def _examples(photos: Sequence[Photo], labelled: bool) -> Iterator[Example]:
    for photo in photos:
        yield Example(
            photo.id, {"image": photo.path, **({"label": photo.label} if labelled else {})}
        )


def _walk(folder: Path, names: tuple[str, ...], above: frozenset[Path]) -> Iterator[Photo | None]:
    if folder.resolve() in above:  # a link back to a folder that we are in
        return
    try:
        children = list(folder.iterdir())
    except PermissionError as error:
        if folder.name == "lost+found":
            return
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for child in children:
        if child.name.startswith(".") or child.name in _SYSTEM_FOLDERS or child == folder:
            continue
        try:
            status = child.stat()
        except OSError:  # a broken link: if it has a photo's name, it is reported when read
            yield _photo(child, (*names, child.name), None)
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(child, (*names, child.name), above | {folder.resolve()})
        elif stat.S_ISREG(status.st_mode):
            yield _photo(child, (*names, child.name), status)


def _photo(path: Path, names: tuple[str, ...], status: os.stat_result | None) -> Photo | None:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES and (suffix in _RAW_SUFFIXES or not _starts_as_image(path)):
        return None
    # macOS and others spell an accent differently; a name in no encoding must still be printable.
    folders = (name.encode(errors="backslashreplace").decode() for name in names[:-1])
    normalized = tuple(unicodedata.normalize("NFC", name) for name in folders)
    stamp = (status.st_size, status.st_mtime) if status else (0, 0.0)
    return Photo(path, "/".join(names), normalized, stamp)


def _starts_as_image(path: Path) -> bool:
    """Photos saved from the web often have no extension, or one such as `.jpg?width=600`."""
    if path.suffix.lower() in (".txt", ".json", ".xml", ".csv"):  # labels, often one for each photo
        return False
    try:
        with path.open("rb") as file:
            start = file.read(12)
    except OSError:
        return False
    return start.startswith(_SIGNATURES) or start[8:] == b"WEBP"
