import random
from collections.abc import Iterator
from functools import partial

import tpuexp

_QUARTERS = ("north", "east", "south", "west")


@tpuexp.register("winds")
class Winds(tpuexp.Problem):
    """Generated bearings, each labelled with its quarter of the compass."""

    examples: int = 1000

    def open(self) -> tpuexp.Source:
        features = tpuexp.Features(
            inputs={"bearing": tpuexp.declare_feature("input", "bearing", {"type": "angle"})},
            outputs={"quarter": tpuexp.declare_feature("output", "quarter", {"type": "category"})},
        )
        # The config is part of the cache's key already, and nothing else decides these examples.
        return tpuexp.Source("generated winds", "winds", features, self._parts)

    def _parts(self) -> dict[str, list[tpuexp.Part]]:
        draw = random.Random(0)
        bearings = [draw.uniform(0, 360) for _ in range(self.examples)]
        quarters = [_QUARTERS[round(bearing / 90) % 4] for bearing in bearings]

        def read(rows: list[int]) -> Iterator[tpuexp.Example]:
            for row in rows:
                yield tpuexp.Example(str(row), {"bearing": bearings[row], "quarter": quarters[row]})

        splits = self.stratified(quarters)
        return {name: [tpuexp.Part(partial(read, rows))] for name, rows in splits.items()}
