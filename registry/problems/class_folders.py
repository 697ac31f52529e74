"""The `images` and `audio` problems: a folder for each class, perhaps inside split folders."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tpuexp
from tpuexp import (
    ConfigError,
    Features,
    InputFeature,
    Location,
    Part,
    Problem,
    Source,
    UserError,
    notify,
    register,
)
from tpuexp.typing import JsonObject

from ..databases.queries import database_of
from ..features.audio.audio import Audio, rate_for
from ..features.image.image import DEFAULT_SIZE, Image, ImageSize, Resize
from ..features.scalar.category import Category
from ..features.vocabulary import natural_order
from .media import (
    MEDIA,
    PHOTOS,
    RECORDINGS,
    MediaFile,
    as_parts,
    contains_media,
    list_files,
    media_fingerprint,
    open_new_files,
    require_class_folders,
    strip_wrapper_folders,
)
from .row_splits import unused_fractions

# They also count as one word of a longer name, such as seg_train, TrainSet or "Test data".
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@register("images")
class Images(Problem):
    """Your photos: a folder for each class, or a zip or tar of such folders."""

    sweepable_keys = ("image_size", "resize")
    reads_any_file = False

    path: Annotated[str, Location()]
    """A folder with a folder for each class, or an archive of such folders."""
    image_size: ImageSize = DEFAULT_SIZE
    """The side of the square that photos are resized to, in pixels."""
    resize: Resize = "crop"
    """How a photo is made square."""

    def declared(self) -> Features:
        image = Image(size=self.image_size, resize=self.resize)
        return Features({"image": image}, {"label": Category()})

    def open(self) -> Source:
        root = tpuexp.open_location(self.path)
        return open_class_folders(self, root, self.declared().inputs["image"], self.path)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_files(location, features, PHOTOS, labelled=labelled)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> JsonObject | None:
        has_photos = not database_of(values["path"]) and contains_media(values["path"], PHOTOS)
        return {**values, "image_size": DEFAULT_SIZE} if has_photos else None


@register("audio")
class Recordings(Problem):
    """Your recordings: a folder for each class, or a zip or tar of such folders."""

    reads_any_file = False

    path: Annotated[str, Location()]
    """A folder with a folder for each class, or an archive of such folders."""

    def declared(self) -> Features:
        return Features({"audio": Audio()}, {"label": Category()})

    def open(self) -> Source:
        root = tpuexp.open_location(self.path)
        rate = rate_for([file.path for file in list_files(root, RECORDINGS)])
        return open_class_folders(self, root, Audio(sample_rate=rate), self.path)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_files(location, features, RECORDINGS, labelled=labelled)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> JsonObject | None:
        has_sounds = not database_of(values["path"]) and contains_media(values["path"], RECORDINGS)
        return dict(values) if has_sounds else None


def open_class_folders(problem: Problem, root: Path, feature: InputFeature, name: str) -> Source:
    """Open the class folders under `root`, which messages call `name`."""
    media = next(media for media in MEDIA if media.type_name == feature.base_type)
    files = list_files(root, media)
    unwrapped = strip_wrapper_folders(files)
    given = _given_splits(unwrapped) or {"train": unwrapped}
    train = require_class_folders(given.pop("train"), name, media)
    classes = {str(file.label) for file in train}
    _check_classes(train, name)
    labelled = {split for split in given if _is_labelled(split, given[split], classes)}
    for split in labelled:
        given[split] = require_class_folders(given[split], f"the {split} folder of {name}", media)
    scored_classes = {str(file.label) for split in labelled for file in given[split]}
    if unseen := sorted(scored_classes - classes):
        notify(f"No training {media.noun} for the class {', '.join(unseen[:5])}", warning=True)

    def parts() -> dict[str, list[Part]]:
        labels = [file.label for file in train]
        drawn = problem.stratified(
            labels, validation="validation" not in given, test="test" not in given
        )
        found = {
            split: as_parts([train[row] for row in rows], media) for split, rows in drawn.items()
        }
        return found | {
            split: as_parts(given[split], media, labelled=split in labelled) for split in given
        }

    label = Category(classes=sorted({*classes, *unseen}, key=natural_order))
    own = f", with its own {' and '.join(sorted(given, reverse=True))} split" if given else ""
    return Source(
        description=f"class folders in {name}{own}",
        fingerprint=media_fingerprint(files),
        features=Features({feature.base_type: feature}, {"label": label}),
        parts=parts,
        warnings=unused_fractions(problem, given),
    )


def _check_classes(train: list[MediaFile], name: str) -> None:
    """Refuse a single class, and warn if the real classes seem to lie one folder further down."""
    inner: dict[str, set[str]] = defaultdict(set)
    for file in train:
        inner[file.folders[0]].update(file.folders[1:2])
    if len(inner) < 2:
        raise UserError(
            f"There is only one class folder, {train[0].label}, in {name}.",
            "Give the folder that holds a folder for each class.",
        )
    nested = [folder for folder, names in inner.items() if len(names) > 1]
    is_copy = any(inner[folder] <= inner.keys() for folder in nested)
    if nested and (is_copy or len(inner) == 2 or any(map(_split_of, inner))):
        notify(
            f"{nested[0]} is taken as one class, with all the folders in it. If those are the "
            "classes, give that folder, or name the top folders train, val and test.",
            warning=True,
        )


def _is_labelled(split: str, files: list[MediaFile], classes: set[str]) -> bool:
    folders = sorted({file.label for file in files if file.label})
    if classes.intersection(folders) or (split == "validation" and not folders):
        return True
    if split == "validation":
        raise ConfigError.unknown("class folder in the validation split", folders[0], classes)
    if len(folders) > 1:
        notify(f"No test folder, such as {folders[0]}, is a class. None is scored.", warning=True)
    return False


def _given_splits(files: list[MediaFile]) -> dict[str, list[MediaFile]] | None:
    """Return the files by split if the top folders are splits. `train` may also be a class."""
    by_folder: dict[str, list[MediaFile]] = {}
    for file in files:
        if file.label:
            by_folder.setdefault(file.label, []).append(file.without_top_folder())
    splits = {folder: _split_of(folder) for folder in by_folder}
    train = [
        file for folder in by_folder if splits[folder] == "train" for file in by_folder[folder]
    ]
    has_classes = len({file.label for file in strip_wrapper_folders(train)} - {None}) > 1
    if not train or not (has_classes or None not in splits.values()):
        return None

    given: dict[str, list[MediaFile]] = {}
    for folder, split in splits.items():
        if split is None:
            notify(f"Ignored the folder {folder}: it is not train, val or test.", warning=True)
        elif split in given:
            both = " and ".join(name for name in splits if splits[name] == split)
            raise UserError(f"Both {both} look like the {split} split.", "Rename or move one.")
        else:
            given[split] = by_folder[folder]
    given["train"] = strip_wrapper_folders(given["train"])
    classes = {file.label for file in given["train"]} - {None}
    for split, members in given.items():
        if not any(file.label in classes for file in members):
            given[split] = strip_wrapper_folders(members)
    return given


def _split_of(folder: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder).lower())
    splits = {_SPLIT_WORDS.get(re.sub("(set|data|images)$", "", word)) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None
