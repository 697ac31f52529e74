"""`model=tagger`, which learns to tag tokens from scratch."""

from tpuexp import ConfigError, Features, Graph, Memory, Model, register
from tpuexp.typing import Tensor

from ..features.sequence.encoders import ENCODERS, pool_steps
from ..features.sequence.tagging import Tokens
from .inputs import inputs_of_type, with_other_inputs


@register("tagger")
class Tagger(Model):
    """Tags each token by its spelling and its neighbours. model=hub is better on little data."""

    needs = ("tokens",)

    def default_hparams(self, features: Features) -> str:
        return "tagger"

    def build(self, graph: Graph) -> Tensor:
        name = tagged_input(graph.features, "tokens")
        feature = graph.features.inputs[name]
        assert isinstance(feature, Tokens)
        steps, mask = feature.embed_with_dropout(graph.inputs[name], feature.width, graph)
        states = ENCODERS[feature.encoder](steps, mask, feature.depth, graph.dropout)
        graph.memory = Memory(states, mask)
        return with_other_inputs(graph, {name: pool_steps(states, mask)})


def tagged_input(features: Features, type_name: str) -> str:
    names = inputs_of_type(features, type_name)
    if len(names) > 1:
        raise ConfigError(
            f"Both {names[0]} and {names[1]} are of the type tokens, and only one can be tagged.",
            "Leave the other out, or give it the type sequence.",
        )
    return names[0]
