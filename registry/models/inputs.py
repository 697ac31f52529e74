"""What several models need to know about a problem's inputs and outputs."""

from collections.abc import Mapping

from tpuexp import Features, GeneratedFeature, Graph, InputFeature
from tpuexp.typing import Tensor

from ..features.sequence.text import TextInput
from ..lazy import layers

_OTHER_INPUTS_WIDTH = 128
_TOKENS = ("text", "sequence")


def inputs_of_type(features: Features, type_name: str) -> list[str]:
    return [name for name, feature in features.inputs.items() if feature.base_type == type_name]


def with_other_inputs(graph: Graph, vectors: dict[str, Tensor]) -> Tensor:
    """Concatenate the vectors of some inputs with a hidden layer on all the other inputs."""
    parts = list(vectors.values())
    if others := [name for name in graph.inputs if name not in vectors]:
        parts.append(layers.Dense(_OTHER_INPUTS_WIDTH, "relu")(graph.encoded(others)))
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)


def with_ngrams(inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
    """For a model that only takes each input's encoding, and so needs no words in order."""
    return {n: f.preferring_ngrams() if isinstance(f, TextInput) else f for n, f in inputs.items()}


def has_generated_output(features: Features) -> bool:
    return any(isinstance(output, GeneratedFeature) for output in features.outputs.values())


def has_tags(features: Features) -> bool:
    return any(output.base_type == "tags" for output in features.outputs.values())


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
    is_mostly_text = 2 * sum(kind in _TOKENS for kind in types) >= len(types)
    if not is_mostly_text:
        return "tabular_auto"
    encoded = with_ngrams(features.inputs).values()
    return (
        "ngrams"
        if all(getattr(f, "has_ngrams", False) for f in encoded if f.is_one_of(_TOKENS))
        else "text"
    )
