import math
from typing import Any

import tpuexp


@tpuexp.register("angle")
class Angle(tpuexp.InputFeature):
    """A direction, in which 359 degrees lies next to 0."""

    stored_as = "float32"
    raw_type = "number"

    full_turn: float = 360.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    def store(self, value: Any) -> float:
        try:
            return math.nan if value is None else float(value) * math.tau / self.full_turn
        except ValueError as error:
            raise tpuexp.UnusableValue(f"{value!r} is not an angle") from error

    def parse(self, stored: Any) -> Any:
        import tensorflow as tf

        point = tf.stack([tf.cos(stored), tf.sin(stored)], axis=1)
        return tf.where(tf.math.is_nan(point), 0.0, point)

    def encode(self, value: Any, graph: tpuexp.Graph) -> Any:
        return value
