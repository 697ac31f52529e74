from dataclasses import replace
from pathlib import Path
from typing import Annotated

import tpuexp
from tpuexp import Features, Location, Problem, Source, register

from ..features.image.image import DEFAULT_SIZE, Image, ImageSize, Resize
from ..features.scalar.category import Category
from .class_folders import open_class_folders
from .media import PHOTOS
from .media_listing import open_new_files
from .petals import find_layout, open_new_records, open_petals, records_in
from .row_splits import unused_fractions

KAGGLE_INPUT = Path("/kaggle/input")
_COMPETITIONS = ("tpu-getting-started", "flower-classification-with-tpus")
_PHOTOS_URL = (
    "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
)
_PHOTOS_SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"


@register("flowers")
class Flowers(Problem):
    """Kaggle's Petals to the Metal, TensorFlow's flower_photos, or your own class folders."""

    path: Annotated[str, Location()] | None = None
    url: Annotated[str, Location()] = _PHOTOS_URL
    image_size: ImageSize | None = None  # that of the Petals folder, or else 224
    resize: Resize = "crop"

    def declared(self) -> Features:
        return Features({"image": self._image()}, {"label": Category()})

    def open(self) -> Source:
        if location := self.path or _on_kaggle():
            root, name = tpuexp.open_location(location), str(location)
        else:
            root, name = tpuexp.open_location(self._download()), f"flower_photos, from {self.url}"
        if layout := find_layout(root, self._image().size):
            source = open_petals(layout, self._image(layout.size))
            return replace(source, warnings=unused_fractions(self, ("validation", "test")))
        return open_class_folders(self, root, self._image(), name)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        root = tpuexp.open_location(location)
        layout = find_layout(root, features.inputs["image"].shape[0])
        files = layout.files("validation" if labelled else "test") if layout else records_in(root)
        if files:
            return open_new_records(files, features, labelled=labelled)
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


def _on_kaggle() -> Path | None:
    roots = (KAGGLE_INPUT, KAGGLE_INPUT / "competitions")
    mounts = (root / competition for competition in _COMPETITIONS for root in roots)
    return next((mount for mount in mounts if mount.is_dir()), None)
