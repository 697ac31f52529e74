from collections.abc import Mapping
from typing import Annotated

from annotated_types import Interval

import tpuexp
from tpuexp import Features, InputFeature, Location, Problem, Source, register

from ..features.image import Image, Resize
from .class_folders import open_class_folders
from .photo_listing import open_new_photos

ImageSize = Annotated[int, Interval(ge=4, le=2048)]
DEFAULT_SIZE = 224


@register("images")
class Images(Problem):
    """Your photos: a folder for each class, or a zip or tar of such folders."""

    path: Annotated[str, Location()]
    image_size: ImageSize = DEFAULT_SIZE
    resize: Resize = "crop"

    def inputs(self) -> Mapping[str, InputFeature]:
        return {"image": Image(size=self.image_size, resize=self.resize)}

    def open(self) -> Source:
        root = tpuexp.open_location(self.path)
        return open_class_folders(self, root, self.inputs()["image"], self.path)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_photos(location, features, labelled=labelled)
