"""Tells photos and recordings from the other files that lie among them."""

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
_FILES_A_SHARD = 256


@dataclass(frozen=True)
class Medium:
    type_name: str
    noun: str
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes]
    look_alikes: tuple[str, ...] = ()

    def is_at(self, path: Path) -> bool:
        """Files saved from the web often have no extension, or one such as `.jpg?width=600`."""
        suffix = path.suffix.lower()
        if suffix in self.suffixes or suffix in (*_LABEL_SUFFIXES, *self.look_alikes):
            return suffix in self.suffixes
        try:
            with path.open("rb") as file:
                return bool(self.signature.match(file.read(12)))
        except OSError:
            return False


PHOTOS = Medium(
    "image",
    "photos",
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
    ),
    re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP", re.DOTALL),
    look_alikes=(".dng", ".cr2", ".nef", ".arw", ".pef"),  # TIFF inside, but only a thumbnail reads
)
RECORDINGS = Medium(
    "audio",
    "recordings",
    # The last three cannot be read. They are listed, so that they are named when skipped.
    (
        ".wav",
        ".flac",
        ".ogg",
        ".oga",
        ".opus",
        ".mp3",
        ".aif",
        ".aiff",
        ".au",
        ".m4a",
        ".aac",
        ".wma",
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
    """Those that it lies in, outermost first, that no one has accounted for yet."""
    status: os.stat_result | None

    def inside(self) -> "MediaFile":
        return replace(self, folders=self.folders[1:])

    @property
    def label(self) -> str | None:
        return self.folders[0] if self.folders else None


def list_files(root: Path, medium: Medium) -> list[MediaFile]:
    """In an order that is the same on every machine."""
    if not root.is_dir():
        found = [_media_file(root, (root.name,), root.stat(), medium)]
    else:
        found = list(_walk(root, (), frozenset(), medium))
    files = [file for file in found if file]
    if not files:
        raise UserError(
            f"There are no {medium.noun} in {root}.",
            f"Give a folder, zip or tar that has a folder of {medium.noun} for each class.",
            *["For the TFRecords of Petals to the Metal, use problem=flowers."]
            * (medium is PHOTOS),
        )
    return sorted(files, key=lambda file: unicodedata.normalize("NFC", file.id))


def holds(location: str, medium: Medium) -> bool:
    """Whether it is a folder or archive that has such files."""
    if any(mark in location for mark in "*?"):
        return False
    root = tpuexp.open_location(location)
    return root.is_dir() and any(_walk(root, (), frozenset(), medium))


def unwrapped(files: list[MediaFile]) -> list[MediaFile]:
    """Step into a folder that only wraps the others, as an archive's top folder does."""
    while True:
        nested = [file for file in files if file.folders]
        if len({file.label for file in nested}) != 1 or all(len(p.folders) < 2 for p in nested):
            return files
        files = [file.inside() for file in files]


def media_fingerprint(files: Sequence[MediaFile]) -> str:
    # Installing the HEIC reader makes photos usable that were skipped.
    reads_heic = "pi_heif" in sys.modules or find_spec("pi_heif") is not None
    digest = fingerprint([file.path for file in files], [file.status for file in files])
    return f"{digest} {reads_heic}"


def as_parts(files: Sequence[MediaFile], medium: Medium, *, labelled: bool = True) -> list[Part]:
    chunks = (files[i : i + _FILES_A_SHARD] for i in range(0, len(files), _FILES_A_SHARD))
    return [
        Part(partial(_examples, chunk, medium.type_name, labelled), len(chunk)) for chunk in chunks
    ]


def in_class_folders(files: list[MediaFile], where: object, medium: Medium) -> list[MediaFile]:
    if loose := [file.id for file in files if not file.label]:
        if len(loose) == len(files):
            raise UserError(
                f"The {medium.noun} in {where} have no classes.",
                f"Put them in one folder for each class, such as cats/1{medium.suffixes[0]}.",
            )
        tpuexp.notify(
            f"Passed over {len(loose):,} outside any class folder, such as {loose[0]}", warning=True
        )
    return [file for file in files if file.label]


def open_new_files(location: str, features: Features, medium: Medium, *, labelled: bool) -> Source:
    files = list_files(tpuexp.open_location(location), medium)
    if labelled:
        known = features.outputs["label"].positions  # type: ignore[attr-defined]
        if not any(file.label in known for file in files):
            files = unwrapped(files)
        files = in_class_folders(files, location, medium)
        for file in files:
            if file.label not in known and len(file.folders) > 1 and file.folders[1] in known:
                raise UserError(
                    f"The classes in {location} lie one folder further down.",
                    f"Give the folder to score, such as {location.rstrip('/')}/{files[-1].label}.",
                )
            if file.label not in known:
                raise ConfigError.unknown("class folder", str(file.label), known)
    parts = {"test": as_parts(files, medium, labelled=labelled)}
    return Source(
        f"{medium.noun} in {location}",
        f"{media_fingerprint(files)} {labelled}",
        features,
        lambda: parts,
    )


def _examples(files: Sequence[MediaFile], name: str, labelled: bool) -> Iterator[Example]:
    for file in files:
        yield Example(file.id, {name: file.path, **({"label": file.label} if labelled else {})})


def _walk(
    folder: Path, names: tuple[str, ...], above: frozenset[Path], medium: Medium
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
            yield _media_file(child, (*names, child.name), None, medium)
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(child, (*names, child.name), above | {folder.resolve()}, medium)
        elif stat.S_ISREG(status.st_mode):
            yield _media_file(child, (*names, child.name), status, medium)


def _media_file(
    path: Path, names: tuple[str, ...], status: os.stat_result | None, medium: Medium
) -> MediaFile | None:
    if not medium.is_at(path):
        return None
    # macOS and others spell an accent differently; a name in no encoding must still be printable.
    folders = (name.encode(errors="backslashreplace").decode() for name in names[:-1])
    normalized = tuple(unicodedata.normalize("NFC", name) for name in folders)
    return MediaFile(path, "/".join(names), normalized, status)
