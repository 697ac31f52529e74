"""The hparams set that suits a problem's types, for the models that take any."""

from tpuexp import Features, GeneratedFeature


def is_generating(features: Features) -> bool:
    return any(isinstance(output, GeneratedFeature) for output in features.outputs.values())


def recipe_for(features: Features) -> str:
    types = [feature.name for feature in features.inputs.values()]
    if is_generating(features):
        return "transformer_tiny"
    if "image" in types:
        return "default"
    if "audio" in types:
        return "audio"
    if any(getattr(output, "continues", None) for output in features.outputs.values()):
        return "forecast"
    is_mostly_text = 2 * sum(kind in ("text", "sequence") for kind in types) >= len(types)
    return "text" if is_mostly_text else "tabular"
