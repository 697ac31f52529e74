"""What several models need to know about a problem's inputs and outputs."""

from tpuexp import Features, GeneratedFeature, Graph
from tpuexp.typing import Tensor

from ..lazy import layers

_OTHER_INPUTS_WIDTH = 128


def inputs_of_type(features: Features, type_name: str) -> list[str]:
    return [name for name, feature in features.inputs.items() if feature.base_type == type_name]


def with_other_inputs(graph: Graph, vectors: dict[str, Tensor]) -> Tensor:
    """Concatenate the vectors of some inputs with a hidden layer on all the other inputs."""
    parts = list(vectors.values())
    if others := [name for name in graph.inputs if name not in vectors]:
        parts.append(layers.Dense(_OTHER_INPUTS_WIDTH, "relu")(graph.encoded(others)))
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)


def has_generated_output(features: Features) -> bool:
    return any(isinstance(output, GeneratedFeature) for output in features.outputs.values())


def hparams_for(features: Features) -> str:
    """Return the hparams set that suits these features, for a model that takes any type."""
    types = [feature.base_type for feature in features.inputs.values()]
    if has_generated_output(features):
        return "transformer_tiny"
    if "image" in types:
        return "default"
    if "audio" in types:
        return "audio"
    if any(getattr(output, "continues", None) for output in features.outputs.values()):
        return "forecast"
    is_mostly_text = 2 * sum(kind in ("text", "sequence") for kind in types) >= len(types)
    return "text" if is_mostly_text else "tabular_auto"
