"""Finds the photos or recordings under a folder, and turns them into a source's parts."""

import os
import re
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

from .fingerprints import fingerprint

_LABEL_SUFFIXES = {".txt", ".json", ".xml", ".csv"}  # often one beside each example
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_FILES_PER_PART = 256


@dataclass(frozen=True)
class MediaType:
    """How to tell photos, or recordings, from the other files that lie among them."""

    type_name: str
    noun: str
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]
    excluded_suffixes: tuple[str, ...] = ()

    def matches(self, path: Path) -> bool:
        suffix = path.suffix.lower()
        if suffix in self.suffixes:
            return True
        if suffix in _LABEL_SUFFIXES or suffix in self.excluded_suffixes:
            return False
        # Files saved from the web often have no extension, or one such as `.jpg?width=600`.
        try:
            with path.open("rb") as file:
                return bool(self.signature.match(file.read(12)))
        except OSError:
            return False


PHOTOS = MediaType(
    "image",
    "photos",
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
    ),
    re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP", re.DOTALL),
    excluded_suffixes=(".dng", ".cr2", ".nef", ".arw", ".pef"),  # raw: only a thumbnail reads
)
RECORDINGS = MediaType(
    "audio",
    "recordings",
    (
        *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au"),
        *(".m4a", ".aac", ".wma"),  # unreadable, but listed so that they are named when skipped
    ),
    re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|FORM....AIF", re.DOTALL),
)
MEDIA = (PHOTOS, RECORDINGS)


@dataclass(frozen=True)
class MediaFile:
    path: Path
    id: str
    """Its path from the folder that the user gave."""
    folders: tuple[str, ...]
    """The folders that hold it, outermost first, less any wrapper or split folder."""
    status: os.stat_result | None

    def without_top_folder(self) -> "MediaFile":
        return replace(self, folders=self.folders[1:])

    @property
    def label(self) -> str | None:
        return self.folders[0] if self.folders else None


def list_files(root: Path, media: MediaType) -> list[MediaFile]:
    """Return the media files under `root`, in an order that is the same on every machine."""
    if root.is_dir():
        files = list(walk_files(root, media))
    else:
        files = list(filter(None, [_media_file(root, (root.name,), root.stat(), media)]))
    if not files:
        hints = [f"Give a folder, zip or tar that has a folder of {media.noun} for each class."]
        if media is PHOTOS:
            hints.append("For the TFRecords of Petals to the Metal, use problem=flowers.")
        raise UserError(f"There are no {media.noun} in {root}.", *hints)
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.id))


def walk_files(folder: Path, media: MediaType) -> Iterator[MediaFile]:
    return filter(None, _walk(folder, (), frozenset(), media))


def contains_media(location: str, media: MediaType) -> bool:
    """Return whether the location is a folder or archive that has such files."""
    if any(mark in location for mark in "*?"):
        return False
    root = tpuexp.open_location(location)
    return root.is_dir() and any(walk_files(root, media))


def strip_wrapper_folders(files: list[MediaFile]) -> list[MediaFile]:
    """Step into a folder that only wraps the others, as an archive's top folder does."""
    while True:
        nested = [file for file in files if file.folders]
        has_one_top_folder = len({file.label for file in nested}) == 1
        if not has_one_top_folder or all(len(file.folders) == 1 for file in nested):
            return files
        files = [file.without_top_folder() for file in files]


def media_fingerprint(files: Sequence[MediaFile]) -> str:
    # Installing the HEIC reader makes photos usable that were skipped.
    reads_heic = "pi_heif" in sys.modules or find_spec("pi_heif") is not None
    digest = fingerprint([file.path for file in files], [file.status for file in files])
    return f"{digest} {reads_heic}"


def as_parts(files: Sequence[MediaFile], media: MediaType, *, labelled: bool = True) -> list[Part]:
    chunks = (files[i : i + _FILES_PER_PART] for i in range(0, len(files), _FILES_PER_PART))
    return [
        Part(partial(_examples, chunk, media.type_name, labelled), len(chunk)) for chunk in chunks
    ]


def require_class_folders(files: list[MediaFile], where: str, media: MediaType) -> list[MediaFile]:
    """Return the files that lie in a class folder, and warn of the others."""
    if loose := [file.id for file in files if not file.label]:
        if len(loose) == len(files):
            raise UserError(
                f"The {media.noun} in {where} have no classes.",
                f"Put them in one folder for each class, such as cats/1{media.suffixes[0]}.",
            )
        tpuexp.notify(
            f"Ignored {len(loose):,} outside any class folder, such as {loose[0]}", warning=True
        )
    return [file for file in files if file.label]


def open_new_files(
    location: str, features: Features, media: MediaType, *, labelled: bool
) -> Source:
    """Open new files for a trained run. Labelled ones lie in folders named for its classes."""
    files = list_files(tpuexp.open_location(location), media)
    if labelled:
        known = features.outputs["label"].positions  # type: ignore[attr-defined]
        if not any(file.label in known for file in files):
            files = strip_wrapper_folders(files)
        files = require_class_folders(files, location, media)
        for file in files:
            if file.label not in known and len(file.folders) > 1 and file.folders[1] in known:
                raise UserError(
                    f"The classes in {location} lie one folder further down.",
                    f"Give the folder to score, such as {location.rstrip('/')}/{files[-1].label}.",
                )
            if file.label not in known:
                raise ConfigError.unknown("class folder", str(file.label), known)
    parts = {"test": as_parts(files, media, labelled=labelled)}
    digest = f"{media_fingerprint(files)} {labelled}"
    return Source(f"{media.noun} in {location}", digest, features, lambda: parts)


def _examples(files: Sequence[MediaFile], name: str, labelled: bool) -> Iterator[Example]:
    for file in files:
        values = {name: file.path, "label": file.label} if labelled else {name: file.path}
        yield Example(file.id, values)


def _walk(
    folder: Path, names: tuple[str, ...], above: frozenset[Path], media: MediaType
) -> Iterator[MediaFile | None]:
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
        except OSError:  # a broken link: if its name fits, it is reported when read
            yield _media_file(child, (*names, child.name), None, media)
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(child, (*names, child.name), above | {folder.resolve()}, media)
        elif stat.S_ISREG(status.st_mode):
            yield _media_file(child, (*names, child.name), status, media)


def _media_file(
    path: Path, names: tuple[str, ...], status: os.stat_result | None, media: MediaType
) -> MediaFile | None:
    if not media.matches(path):
        return None
    # macOS encodes accents differently, and a name in no valid encoding must still be printable.
    folders = (name.encode(errors="backslashreplace").decode() for name in names[:-1])
    normalized = tuple(unicodedata.normalize("NFC", name) for name in folders)
    return MediaFile(path, "/".join(names), normalized, status)
