import itertools
from typing import Annotated, Any, Literal

from annotated_types import Ge, Interval

from tpuexp import ConfigError, Features, Graph, Model, Names, register

from ..features.scalar.category import CategoryInput
from .recipes import recipe_for

_MOST_CROSSES = 28  # every pair of eight columns
_CROSS_WIDTH = 4


@register("linear")
class Linear(Model):
    """No hidden layer: the head on the encoded inputs. The baseline to beat."""

    def build(self, graph: Graph) -> Any:
        return graph.encoded()

    def default_hparams(self, features: Features) -> str:
        recipe = recipe_for(features)
        return "linear" if recipe in ("default", "tabular") else recipe


@register("mlp")
class Mlp(Model):
    """Dense layers on the encoded inputs."""

    width: Annotated[int, Ge(1)] = 256
    depth: Annotated[int, Ge(1)] = 2
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"

    def build(self, graph: Graph) -> Any:
        return self.deep(graph.encoded(), graph)

    def default_hparams(self, features: Features) -> str:
        return recipe_for(features)

    def deep(self, hidden: Any, graph: Graph) -> Any:
        from keras import layers

        for position in range(self.depth):
            if position:
                hidden = graph.dropout(hidden)
            hidden = layers.Dense(self.width, self.activation)(hidden)
        return hidden


@register("wide_deep")
class WideDeep(Mlp):
    """An mlp, and beside it the encoded inputs and crossed categories straight to the head."""

    crosses: Literal["auto"] | Annotated[list[list[str]], Names()] = "auto"
    buckets: Annotated[int, Interval(ge=2, le=100_000)] = 10_000  # the most places of a cross

    def build(self, graph: Graph) -> Any:
        from keras import layers

        encoded = graph.encoded()
        crosses = [self._crossed(names, graph) for names in self._crosses(graph)]
        return layers.Concatenate()([self.deep(encoded, graph), encoded, *crosses])

    def _crosses(self, graph: Graph) -> list[list[str]]:
        """By default the pairs with the fewest combinations, which have most examples of each."""
        places = _category_places(graph)
        if self.crosses == "auto":
            pairs = itertools.combinations(sorted(places, key=places.__getitem__)[:32], 2)
            fewest = sorted(pairs, key=lambda pair: places[pair[0]] * places[pair[1]])
            return [list(pair) for pair in fewest[:_MOST_CROSSES]]
        for name in itertools.chain(*self.crosses):
            if name not in places:
                raise ConfigError.unknown("category input", name, places, "model.crosses")
        return [names for names in self.crosses if names]

    def _crossed(self, names: list[str], graph: Graph) -> Any:
        from keras import layers, ops

        places = _category_places(graph)
        combined, count = 0, 1
        for name in names:
            combined = ops.mod(graph.inputs[name] * count + combined, self.buckets)
            count = min(count * places[name], self.buckets - 1)
        # From zero, so that a combination that training never saw adds nothing.
        return layers.Embedding(count + 1, _CROSS_WIDTH, embeddings_initializer="zeros")(combined)


def _category_places(graph: Graph) -> dict[str, int]:
    inputs = graph.features.inputs.items()
    return {name: feature.places for name, feature in inputs if isinstance(feature, CategoryInput)}
