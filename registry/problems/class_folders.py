"""Reads class folders, with or without train, validation and test folders above them."""

import re
from pathlib import Path

from tpuexp import Features, InputFeature, Part, Problem, Source, UserError, notify

from ..features.category import Category
from .photo_listing import Photo, as_parts, fingerprint, in_class_folders, list_photos, unwrapped

# Also as one word of a longer name, such as seg_train or "Test Set".
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def open_class_folders(problem: Problem, root: Path, image: InputFeature, name: str) -> Source:
    photos = list_photos(root)
    given = _given_splits(unwrapped(photos)) or {"train": unwrapped(photos)}
    train = in_class_folders(given["train"], name)
    classes = {str(photo.label) for photo in train}
    if len(classes) < 2:
        raise UserError(
            f"There is only one class folder, {classes.pop()}, in {name}.",
            "Give the folder that holds a folder for each class.",
        )
    is_test_labelled = any(photo.label in classes for photo in given.get("test", []))
    for split in given.keys() - {"train"} - (set() if is_test_labelled else {"test"}):
        given[split] = in_class_folders(given[split], f"the {split} folder of {name}")
    scored = [*given.get("validation", []), *(given["test"] if is_test_labelled else [])]
    if unseen := sorted({str(photo.label) for photo in scored} - classes):
        notify(f"No training photos for the class {', '.join(unseen[:5])}", warning=True)

    def parts() -> dict[str, list[Part]]:
        labels = [photo.label for photo in train]
        drawn = problem.split(
            labels, validation="validation" not in given, test="test" not in given
        )
        found = {split: as_parts([train[row] for row in rows]) for split, rows in drawn.items()}
        for split in given.keys() - {"train"}:
            found[split] = as_parts(given[split], labelled=split != "test" or is_test_labelled)
        return found

    label = Category(classes=sorted({*classes, *unseen}, key=_natural_order))
    own = [split for split in ("validation", "test") if split in given]
    description = f"class folders in {name}" + (
        f", with its own {' and '.join(own)} split" * bool(own)
    )
    features = Features({"image": image}, {"label": label})
    return Source(description, fingerprint(photos), features, parts)


def _given_splits(photos: list[Photo]) -> dict[str, list[Photo]] | None:
    """None, unless the top folders are splits: `train` may also be a class, beside `bus`."""
    by_folder: dict[str, list[Photo]] = {}
    for photo in photos:
        if photo.label:
            by_folder.setdefault(photo.label, []).append(photo.inside())
    splits = {folder: _split_of(folder) for folder in by_folder}
    train = [
        photo for folder in by_folder if splits[folder] == "train" for photo in by_folder[folder]
    ]
    has_classes = len({photo.label for photo in unwrapped(train)} - {None}) > 1
    if not train or not (has_classes or None not in splits.values()):
        return None

    given: dict[str, list[Photo]] = {}
    for folder, split in splits.items():
        if split is None:
            notify(f"Passed over the folder {folder}: it is not train, val or test.", warning=True)
        elif split in given:
            twins = " and ".join(name for name in splits if splits[name] == split)
            raise UserError(f"Both {twins} look like the {split} split.", "Rename or move one.")
        else:
            given[split] = by_folder[folder]
    given["train"] = unwrapped(given["train"])
    classes = {photo.label for photo in given["train"]} - {None}
    return {
        split: members if any(photo.label in classes for photo in members) else unwrapped(members)
        for split, members in given.items()
    }


def _split_of(folder: str) -> str | None:
    splits = {_SPLIT_WORDS.get(word) for word in re.findall("[a-z]+", folder.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """2 before 10."""
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
