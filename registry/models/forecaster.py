"""The model `forecaster`."""

from typing import Annotated

from annotated_types import Ge

from tpuexp import ConfigError, Features, Graph, Memory, Model, register
from tpuexp.typing import Tensor

from ..features.sequence.forecast import ForecastOutput
from ..lazy import layers, ops

_WINDOW_WIDTH = 8


@register("forecaster")
class Forecaster(Model):
    """For problem=forecast: each step from its lags, its calendar and its known values."""

    needs = ("timeseries",)

    width: Annotated[int, Ge(1)] = 64
    """The units in each dense layer."""
    depth: Annotated[int, Ge(1)] = 3
    """The number of dense layers."""

    def default_hparams(self, features: Features) -> str:
        return "forecaster"

    @classmethod
    def _is_meant_for(cls, features: Features) -> bool:
        return bool(forecasts_of(features))

    def build(self, graph: Graph) -> Tensor:
        """Return what the heads do not read by themselves: the series' names, and other pasts."""
        if not forecasts_of(graph.features):
            raise ConfigError(
                "Model forecaster needs problem=forecast.", "Try model=mlp.", key="model"
            )
        in_heads: set[str | None] = set()
        for output in forecasts_of(graph.features):
            in_heads |= {output.continues, output.calendar, *output.known, *output.known.values()}
        others = [name for name in graph.inputs if name not in in_heads]
        windows = [n for n in others if graph.features.inputs[n].base_type == "timeseries"]
        parts = []
        if rest := [name for name in others if name not in windows]:
            parts.append(graph.encoded(rest))
        if windows:  # through a narrow layer, since they are many numbers that mostly say little
            parts.append(layers.Dense(_WINDOW_WIDTH)(graph.dropout(graph.encoded(windows))))
        if not parts:
            parts.append(ops.zeros_like(next(iter(graph.inputs.values()))[:, 0, :1]))
        context = parts[0] if len(parts) == 1 else layers.Concatenate()(parts)
        states, decoder = ops.expand_dims(context, 1), {"width": self.width, "depth": self.depth}
        graph.memory = Memory(states, ops.ones_like(states[:, :, 0]), decoder)
        return context


def forecasts_of(features: Features) -> list[ForecastOutput]:
    return [output for output in features.outputs.values() if isinstance(output, ForecastOutput)]
