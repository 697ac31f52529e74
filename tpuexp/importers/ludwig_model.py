"""The model, from Ludwig's combiner, or from the encoder of its image."""

from tpuexp.importers.draft import Draft, NotCarried
from tpuexp.importers.ludwig_columns import Column
from tpuexp.importers.ludwig_features import STEP_TYPES
from tpuexp.importers.rules import Rule, apply, within
from tpuexp.importers.settings import Setting, below, word_of

_NAME, _MODEL = ("model", "name"), ("model",)
_DROPOUT = dict.fromkeys(("dropout", "dropout_rate"), Rule("dropout", section=("hparams",)))
_COMBINERS = Rule(
    "name",
    same={"concat": "mlp", "ft_transformer": "ft_transformer"},
    near=dict.fromkeys(("transformer", "tabtransformer"), "ft_transformer"),
    section=_MODEL,
)
_COMBINER_RULES = {
    "mlp": {
        "num_fc_layers": Rule("depth"),
        **dict.fromkeys(("output_size", "fc_size"), Rule("width")),
        "activation": Rule("activation"),
    },
    "ft_transformer": {
        "hidden_size": Rule("width"),
        "num_layers": Rule("depth"),
        "num_heads": Rule("heads"),
    },
}
_IMAGE_ENCODERS = Rule(
    "name",
    same={
        **{name: name for name in ("resnet", "efficientnet", "densenet", "convnext")},
        **dict.fromkeys(("mobilenetv2", "mobilenetv3"), "mobilenet"),
    },
    near={"stacked_cnn": "cnn"},
    section=_MODEL,
)
_VARIANTS = {
    "efficientnet": {
        **{f"b{number}": f"b{number}" for number in range(8)},
        **{f"v2_{size}": f"v2{size}" for size in "sml"},
    },
    "mobilenetv2": {"base": "v2"},
    "mobilenetv3": {"small": "v3small", "large": "v3large"},
}


def carry_model(columns: list[Column], draft: Draft) -> dict[str, Rule]:
    """Returns the rules for the combiner's keys."""
    given = below(draft.settings, "combiner")
    combiner = given.get("type") or given.get("")
    inputs = [column for column in columns if not column.is_output]
    writes = any(column.is_output and column.type in ("text", "sequence") for column in columns)
    if images := [column for column in inputs if column.type == "image"]:
        for image in images:
            _carry_image_encoder(image.given, draft)
    elif writes and any(column.type in STEP_TYPES for column in inputs):
        draft.put(_NAME, "transformer")
    elif word_of(combiner) in (None, "concat"):
        layers = given.get("num_fc_layers")
        is_swept = "combiner.num_fc_layers" in below(draft.settings, "hyperopt", "parameters")
        is_bare = layers and layers.value == 0 and not is_swept and not _layers(given)
        draft.put(_NAME, "linear" if is_bare else "mlp")
        draft.carry(layers if is_bare else None)
    elif combiner:
        with draft.carrying(combiner):
            _choose(_COMBINERS, combiner, draft)
    if word_of(combiner) == "concat":
        draft.carry(combiner)
    rules = within(_MODEL, _COMBINER_RULES.get(draft.get(_NAME), {}) | _DROPOUT)
    if draft.get(_NAME) == "mlp" and (listed := _layers(given)):
        _carry_layers(listed, draft)
    apply(rules, given, draft)
    return rules


def _choose(rule: Rule, setting: Setting, draft: Draft) -> None:
    name, is_same = rule.translate(setting.value)
    if draft.get(_NAME) not in (None, name):
        raise NotCarried(f"all images share the model {draft.get(_NAME)}")
    draft.put(_NAME, name)
    if not is_same:
        draft.changes[setting] = f"the nearest is the model {name}"


def _carry_image_encoder(given: dict[str, Setting], draft: Draft) -> None:
    if not (encoder := given.get("encoder.type")):
        return
    with draft.carrying(encoder):
        _choose(_IMAGE_ENCODERS, encoder, draft)
        rules = {
            "encoder.model_variant": Rule("variant", same=_VARIANTS.get(encoder.value, {})),
            "encoder.resnet_size": Rule("variant"),
            "encoder.use_pretrained": Rule("weights", same={True: "imagenet", False: "none"}),
            "encoder.trainable": Rule("unfreeze", {True: "all", False: 0}, section=("hparams",)),
            "encoder.num_conv_layers": Rule("depth"),
            "encoder.num_filters": Rule("width"),
        }
        apply(within(_MODEL, rules), given, draft)
        if encoder.value == "mobilenetv3" and not draft.get(("model", "variant")):
            draft.put(("model", "variant"), "v3small")


def _layers(given: dict[str, Setting]) -> Setting | None:
    layers = given.get("fc_layers")
    return layers if layers and layers.value and isinstance(layers.value, list) else None


def _carry_layers(layers: Setting, draft: Draft) -> None:
    first = layers.value[0] if isinstance(layers.value[0], dict) else {}
    with draft.carrying(layers):
        if width := first.get("output_size") or first.get("fc_size"):
            draft.take(("model", "width"), width)
        draft.take(("model", "depth"), len(layers.value))
        draft.changes[layers] = "only their number, and the first one's size"
