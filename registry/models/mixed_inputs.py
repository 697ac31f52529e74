"""For a model that has a network of its own for one type of input, and takes others beside it."""

from typing import Any

from tpuexp import Graph

_WIDTH = 128


def inputs_of_type(graph: Graph, type_name: str) -> list[str]:
    return [name for name, feature in graph.features.inputs.items() if feature.name == type_name]


def with_other_inputs(graph: Graph, vectors: dict[str, Any]) -> Any:
    """The vectors of the inputs that they name, joined with a hidden layer on all the others."""
    from keras import layers

    parts = list(vectors.values())
    if others := [name for name in graph.inputs if name not in vectors]:
        parts.append(layers.Dense(_WIDTH, "relu")(graph.encoded(others)))
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)
