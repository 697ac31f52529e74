"""The `digits` problem, which is the default."""

from collections.abc import Iterator
from functools import partial

from tpuexp import Example, Features, Part, Problem, Source, register
from tpuexp.typing import Array

from ..features.image.image import Image
from ..features.scalar.category import Category
from .media import PHOTOS, open_new_files

_WHITE = 16


@register("digits")
class Digits(Problem):
    """scikit-learn's 1,797 handwritten digits, 8 pixels a side. Needs no download."""

    reads_any_file = False

    def open(self) -> Source:
        features = Features(
            inputs={"image": Image(size=8, channels=1)},
            outputs={"label": Category(classes=list(range(10)))},
        )
        return Source("scikit-learn's handwritten digits", "load_digits", features, self._parts)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_files(location, features, PHOTOS, labelled=labelled)

    def _parts(self) -> dict[str, list[Part]]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = (digits.images * 255 / _WHITE).round().astype("uint8")
        labels = digits.target.tolist()
        return {
            name: [Part(partial(_examples, pixels, labels, rows), len(rows))]
            for name, rows in self.stratified(labels).items()
        }


def _examples(pixels: Array, labels: list[int], rows: list[int]) -> Iterator[Example]:
    return (Example(str(row), {"image": pixels[row], "label": labels[row]}) for row in rows)
