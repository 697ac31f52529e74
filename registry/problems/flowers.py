"""The `flowers` problem, which also reads the TFRecords of Kaggle's Petals to the Metal."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated

import tpuexp
from tpuexp import (
    Example,
    Features,
    InputFeature,
    Location,
    Part,
    Problem,
    Source,
    UserError,
    register,
)

from ..features.image.image import DEFAULT_SIZE, Image, ImageSize, Resize
from ..features.scalar.category import Category
from .class_folders import open_class_folders
from .fingerprints import fingerprint
from .media import PHOTOS, open_new_files
from .row_splits import unused_fractions

KAGGLE_INPUT = Path("/kaggle/input")
_COMPETITIONS = ("tpu-getting-started", "flower-classification-with-tpus")
_PHOTOS_URL = (
    "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
)
_PHOTOS_SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"
_SIZE_FOLDER = re.compile(r"tfrecords-jpeg-(\d+)x\1")
_SUFFIXES = (".tfrec", ".tfrecord", ".tfrecords")
_FOLDERS = {"train": ("train",), "validation": ("val", "validation"), "test": ("test",)}


@register("flowers")
class Flowers(Problem):
    """Kaggle's Petals to the Metal, TensorFlow's flower_photos, or your own class folders."""

    sweepable_keys = ("image_size", "resize")
    reads_any_file = False

    path: Annotated[str, Location()] | None = None
    """Petals to the Metal, or class folders. Without it, the photos are downloaded."""
    url: Annotated[str, Location()] = _PHOTOS_URL
    """Where the photos are downloaded from."""
    image_size: ImageSize | None = None
    """The side of a photo in pixels. By default, that of the Petals folder, or else 224."""
    resize: Resize = "crop"
    """How a photo is made square."""

    def declared(self) -> Features:
        return Features({"image": self._image()}, {"label": Category()})

    def open(self) -> Source:
        if location := self.path or _kaggle_mount():
            root, name = tpuexp.open_location(location), str(location)
        else:
            root, name = tpuexp.open_location(self._download()), f"flower_photos, from {self.url}"
        if layout := _find_layout(root, self._image().size):
            source = _open_petals(layout, self._image(layout.size))
            return replace(source, warnings=unused_fractions(self, ("validation", "test")))
        return open_class_folders(self, root, self._image(), name)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        root = tpuexp.open_location(location)
        layout = _find_layout(root, features.inputs["image"].shape[0])
        files = layout.files("validation" if labelled else "test") if layout else _records_in(root)
        if files:
            name, parts = f"TFRecords in {files[0].parent}", {"test": _parts(files, labelled)}
            return Source(name, fingerprint(files), features, lambda: parts)
        return open_new_files(location, features, PHOTOS, labelled=labelled)

    def _image(self, native_size: int | None = None) -> Image:
        return Image(size=self.image_size or native_size or DEFAULT_SIZE, resize=self.resize)

    def _download(self) -> Path:
        return tpuexp.download(
            self.url,
            sha256=_PHOTOS_SHA256 if self.url == _PHOTOS_URL else None,
            hints=[
                "Give a copy of the photos with problem.path=FOLDER_OR_ARCHIVE.",
                "This works with no network: tpuexp problem=digits -m",
            ],
        )


def _kaggle_mount() -> Path | None:
    roots = (KAGGLE_INPUT, KAGGLE_INPUT / "competitions")
    mounts = (root / competition for competition in _COMPETITIONS for root in roots)
    return next((mount for mount in mounts if mount.is_dir()), None)


@dataclass(frozen=True)
class _PetalsLayout:
    folder: Path
    """The folder that holds train/, val/ and test/."""
    size: int | None
    """The size of its images, if the folder's name gives it."""

    def files(self, split: str) -> list[Path]:
        return [file for name in _FOLDERS[split] for file in _records_in(self.folder / name)]


def _find_layout(root: Path, wanted_size: int) -> _PetalsLayout | None:
    """Find the competition's folders. Of several sizes, take the smallest that is large enough."""
    if not root.is_dir():
        return None
    if _records_in(root / "train"):
        named = _SIZE_FOLDER.fullmatch(root.name)
        return _PetalsLayout(root, int(named[1]) if named else None)
    folders = [child for child in root.iterdir() if child.is_dir() and child.name[0] not in "._"]
    sizes = {int(m[1]): child for child in folders if (m := _SIZE_FOLDER.fullmatch(child.name))}
    if sizes:
        size = min((size for size in sizes if size >= wanted_size), default=max(sizes))
        return _PetalsLayout(sizes[size], size)
    is_wrapper = len(folders) == 1 and not folders[0].is_symlink()
    return _find_layout(folders[0], wanted_size) if is_wrapper else None


def _records_in(path: Path) -> list[Path]:
    if not path.exists():
        return []
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [f for f in files if f.suffix.lower() in _SUFFIXES and not f.name.startswith(".")]


def _open_petals(layout: _PetalsLayout, image: InputFeature) -> Source:
    files = {split: layout.files(split) for split in _FOLDERS}
    for split in ("train", "validation"):
        if not files[split]:
            raise UserError(
                f"There are no .tfrec files in {layout.folder / _FOLDERS[split][0]}.",
                "The Petals to the Metal layout has train, val and test folders of them.",
            )
    names = (resources.files(__package__) / "petals_classes.txt").read_text("utf-8").splitlines()
    label = Category(classes=list(range(len(names))), names=names)
    return Source(
        description=f"Petals to the Metal TFRecords in {layout.folder}",
        fingerprint=fingerprint([file for group in files.values() for file in group]),
        features=Features({"image": image}, {"label": label}),
        parts=lambda: {split: _parts(group, split != "test") for split, group in files.items()},
        metric="macro_f1",  # what the competition scores
    )


def _parts(files: Sequence[Path], needs_class: bool) -> list[Part]:
    counts = (re.search(r"x\d+-(\d+)$", file.stem) for file in files)  # as in 00-224x224-798
    return [
        Part(partial(_examples, file, needs_class), int(count[1]) if count else None)
        for file, count in zip(files, counts, strict=True)
    ]


def _examples(file: Path, needs_class: bool) -> Iterator[Example]:
    for number, record in enumerate(tpuexp.read_tfrecord(file), start=1):
        image, label = _first(record, "image", "img"), _first(record, "class", "label")
        if not isinstance(image, bytes) or (needs_class and label is None):
            missing = "class (or label)" if isinstance(image, bytes) else "image (or img)"
            raise UserError(
                f"Record {number} of {file} has no {missing}.",
                f"Its keys are {', '.join(sorted(record)) or 'none'}.",
            )
        values = {"image": image} if label is None else {"image": image, "label": _text(label)}
        given_id = _first(record, "id")
        yield Example(f"{file.name}:{number}" if given_id is None else _text(given_id), values)


def _first(record: Mapping[str, Sequence[object]], *keys: str) -> object:
    return next((record[key][0] for key in keys if record.get(key)), None)


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
