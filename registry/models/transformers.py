"""The models `ft_transformer`, for tables, and `transformer`, for sequences."""

from typing import Annotated

from annotated_types import Ge, Interval

from tpuexp import ConfigError, Features, Graph, Memory, Model, register
from tpuexp.typing import Tensor

from ..features.sequence.encoders import (
    SequentialInput,
    add_positions,
    attention_blocks,
    pool_steps,
)
from ..lazy import layers, ops
from .inputs import has_generated_output

Size = Annotated[int, Ge(1)]

_MAX_COLUMNS = 512  # The cost of attention grows with the square of this.


@register("ft_transformer")
class FtTransformer(Model):
    """A Transformer over a table's columns, with one token for each."""

    width: Size = 48
    """The size of each column's token."""
    depth: Size = 2
    """The number of Transformer blocks."""
    heads: Size = 4
    """The number of attention heads."""

    def __post_init__(self) -> None:
        _check_heads(self.width, self.heads)

    def default_hparams(self, features: Features) -> str:
        return "ft_transformer"

    def build(self, graph: Graph) -> Tensor:
        if len(graph.inputs) > _MAX_COLUMNS:
            raise ConfigError(
                f"ft_transformer takes up to {_MAX_COLUMNS} inputs, not {len(graph.inputs):,}.",
                "Use model=mlp, or choose some with problem.inputs.",
                key="model",
            )
        tokens = [layers.Dense(self.width)(graph.encoded([name])) for name in graph.inputs]
        summary = layers.Embedding(1, self.width)(ops.zeros_like(tokens[0][:, 0], dtype="int32"))
        states = ops.stack([summary, *tokens], axis=1)
        return attention_blocks(states, None, self.depth, self.heads, graph.dropout)[:, 0]


@register("transformer")
class Transformer(Model):
    """An encoder-decoder for sequence to sequence; for other outputs, its encoder alone."""

    # If they are null, these three come from the hparams set, such as transformer_base.
    width: Size | None = None
    """The size of each token. By default it comes from `hparams.model_shape`."""
    depth: Size | None = None
    """The number of blocks. By default it comes from `hparams.model_shape`."""
    heads: Size | None = None
    """The number of attention heads. By default it comes from `hparams.model_shape`."""
    beam_size: Annotated[int, Interval(ge=1, le=64)] = 4
    """How many candidates the beam search keeps. 1 is greedy decoding."""

    def __post_init__(self) -> None:
        if self.width and self.heads:
            _check_heads(self.width, self.heads)

    def default_hparams(self, features: Features) -> str:
        return "transformer_tiny" if has_generated_output(features) else "transformer_encoder"

    def default_search(self) -> str:
        return "transformer"

    def build(self, graph: Graph) -> Tensor:
        width, depth, heads = self.width or 128, self.depth or 2, self.heads or 4
        steps, masks = zip(*(_as_steps(name, width, graph) for name in graph.inputs), strict=True)
        states, mask = (ops.concatenate(list(parts), axis=1) for parts in (steps, masks))
        states = attention_blocks(graph.dropout(states), mask, depth, heads, graph.dropout)
        decoder = {"width": width, "depth": depth, "heads": heads, "beam_size": self.beam_size}
        graph.memory = Memory(states, mask, decoder)
        return pool_steps(states, mask)


def _as_steps(name: str, width: int, graph: Graph) -> tuple[Tensor, Tensor]:
    """Return an input's steps and their mask. An input that is not sequential is one step."""
    feature = graph.features.inputs[name]
    if isinstance(feature, SequentialInput):
        steps, mask = feature.embed(graph.inputs[name], width)
        return add_positions(steps, mask), mask
    step = ops.expand_dims(layers.Dense(width)(graph.encoded([name])), 1)
    return step, ops.ones_like(step[:, :, 0])


def _check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ConfigError(
            f"model.width={width} does not divide among model.heads={heads}.", key="model.heads"
        )
