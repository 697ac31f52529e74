from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tpuexp
from tpuexp import Features, Location, Problem, Source, register

from ..features.audio.audio import Audio, rate_for
from ..features.scalar.category import Category
from .class_folders import open_class_folders
from .media import RECORDINGS
from .media_listing import holds, list_files, open_new_files


@register("audio")
class Recordings(Problem):
    """Your recordings: a folder for each class, or a zip or tar of such folders."""

    path: Annotated[str, Location()]

    def declared(self) -> Features:
        return Features({"audio": Audio()}, {"label": Category()})

    def open(self) -> Source:
        root = tpuexp.open_location(self.path)
        return open_class_folders(self, root, Audio(sample_rate=_rate(root)), self.path)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_files(location, features, RECORDINGS, labelled=labelled)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        return dict(values) if holds(values["path"], RECORDINGS) else None


def _rate(root: Path) -> int:
    return rate_for([file.path for file in list_files(root, RECORDINGS)])
