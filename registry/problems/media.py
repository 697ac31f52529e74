"""Tells photos and recordings from the other files that lie among them."""

import re
from dataclasses import dataclass
from pathlib import Path

_LABEL_SUFFIXES = {".txt", ".json", ".xml", ".csv"}  # often one beside each example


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
