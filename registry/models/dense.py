"""The models that are made of dense layers: `linear`, `mlp` and `wide_deep`."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Literal

from annotated_types import Ge, Interval

from tpuexp import ConfigError, Features, Graph, InputFeature, Model, Names, register
from tpuexp.typing import Tensor

from ..features.scalar.category import CategoryInput
from ..lazy import layers, ops
from .inputs import hparams_for, with_ngrams

_MAX_CROSSES = 28  # Every pair of eight columns.
_CROSS_WIDTH = 4


@register("linear")
class Linear(Model):
    """No hidden layer: the head on the encoded inputs. The baseline to beat."""

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        return with_ngrams(inputs)

    def build(self, graph: Graph) -> Tensor:
        return graph.encoded()

    def default_hparams(self, features: Features) -> str:
        name = hparams_for(features)
        return "linear" if name in ("default", "tabular_auto") else name


@register("mlp")
class Mlp(Model):
    """Dense layers on the encoded inputs."""

    width: Annotated[int, Ge(1)] = 256
    """The units in each hidden layer."""
    depth: Annotated[int, Ge(1)] = 2
    """The number of hidden layers."""
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"
    """The function after each hidden layer."""

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        return with_ngrams(inputs)

    def build(self, graph: Graph) -> Tensor:
        return self._hidden_layers(graph.encoded(), graph)

    def default_hparams(self, features: Features) -> str:
        return hparams_for(features)

    def _hidden_layers(self, hidden: Tensor, graph: Graph) -> Tensor:
        for position in range(self.depth):
            if position:
                hidden = graph.dropout(hidden)
            hidden = layers.Dense(self.width, self.activation)(hidden)
        return hidden


@register("wide_deep")
class WideDeep(Mlp):
    """An mlp, and beside it the encoded inputs and crossed categories straight to the head."""

    crosses: Literal["auto"] | Annotated[list[list[str]], Names()] = "auto"
    """Lists of category inputs to cross. `auto` takes the pairs with the fewest values."""
    buckets: Annotated[int, Interval(ge=2, le=100_000)] = 10_000
    """The largest number of ids that a cross is hashed into."""

    def build(self, graph: Graph) -> Tensor:
        encoded = graph.encoded()
        crosses = [self._embed_cross(names, graph) for names in self._crosses(graph)]
        return layers.Concatenate()([self._hidden_layers(encoded, graph), encoded, *crosses])

    def _crosses(self, graph: Graph) -> list[list[str]]:
        """By default, cross the pairs with the fewest combinations, since each is seen most."""
        sizes = _category_sizes(graph)
        if self.crosses == "auto":
            pairs = itertools.combinations(sorted(sizes, key=sizes.__getitem__)[:32], 2)
            fewest = sorted(pairs, key=lambda pair: sizes[pair[0]] * sizes[pair[1]])
            return [list(pair) for pair in fewest[:_MAX_CROSSES]]
        for name in itertools.chain(*self.crosses):
            if name not in sizes:
                raise ConfigError.unknown("category input", name, sizes, "model.crosses")
        return [names for names in self.crosses if names]

    def _embed_cross(self, names: list[str], graph: Graph) -> Tensor:
        sizes = _category_sizes(graph)
        combined, count = 0, 1
        for name in names:
            # A value that was added to an earlier run's is crossed as the unseen one.
            ids = ops.where(graph.inputs[name] < sizes[name], graph.inputs[name], 0)
            combined = ops.mod(ids * count + combined, self.buckets)
            count = min(count * sizes[name], self.buckets - 1)
        # It starts at zero, so that a combination that training never saw adds nothing.
        return layers.Embedding(count + 1, _CROSS_WIDTH, embeddings_initializer="zeros")(combined)


def _category_sizes(graph: Graph) -> dict[str, int]:
    inputs = graph.features.inputs.items()
    return {name: f.first_id_count for name, f in inputs if isinstance(f, CategoryInput)}
