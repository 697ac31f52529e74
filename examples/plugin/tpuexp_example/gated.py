from typing import Any

import tpuexp


@tpuexp.register("gated")
class Gated(tpuexp.Model):
    """One layer of gated linear units."""

    width: int = 64

    def build(self, graph: tpuexp.Graph) -> Any:
        from keras import layers

        inputs = graph.encoded()
        return layers.Dense(self.width)(inputs) * layers.Dense(self.width, "sigmoid")(inputs)
