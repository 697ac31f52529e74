from typing import Annotated, Any, Literal

from annotated_types import Ge

from tpuexp import Graph, Model, register


@register("linear")
class Linear(Model):
    """No hidden layer: the head on the encoded inputs. The baseline to beat."""

    def build(self, graph: Graph) -> Any:
        return graph.encoded()

    def default_hparams(self) -> str:
        return "linear"


@register("mlp")
class Mlp(Model):
    """Dense layers on the encoded inputs."""

    width: Annotated[int, Ge(1)] = 256
    depth: Annotated[int, Ge(1)] = 2
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"

    def build(self, graph: Graph) -> Any:
        from keras import layers

        hidden = graph.encoded()
        for position in range(self.depth):
            if position:
                hidden = graph.dropout(hidden)
            hidden = layers.Dense(self.width, self.activation)(hidden)
        return hidden
