from collections.abc import Mapping
from typing import Annotated, Any

import tpuexp
from tpuexp import Features, Location, Problem, Source, register

from ..features.image.image import DEFAULT_SIZE, Image, ImageSize, Resize
from ..features.scalar.category import Category
from .class_folders import open_class_folders
from .media import PHOTOS
from .media_listing import holds, open_new_files


@register("images")
class Images(Problem):
    """Your photos: a folder for each class, or a zip or tar of such folders."""

    path: Annotated[str, Location()]
    image_size: ImageSize = DEFAULT_SIZE
    resize: Resize = "crop"

    def declared(self) -> Features:
        image = Image(size=self.image_size, resize=self.resize)
        return Features({"image": image}, {"label": Category()})

    def open(self) -> Source:
        root = tpuexp.open_location(self.path)
        return open_class_folders(self, root, self.declared().inputs["image"], self.path)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_files(location, features, PHOTOS, labelled=labelled)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        return {**values, "image_size": DEFAULT_SIZE} if holds(values["path"], PHOTOS) else None
