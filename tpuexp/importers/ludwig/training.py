"""The model, from Ludwig's combiner, or from the encoder of its image."""

from tpuexp.importers.draft import Draft, NotCarried, Rule, apply, within
from tpuexp.importers.ludwig.columns import Column
from tpuexp.importers.ludwig.features import STEP_TYPES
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


_OPTIMIZER = Rule(
    "optimizer",
    same={
        **{name: name for name in ("adam", "adamw", "sgd", "rmsprop")},
        **dict.fromkeys(("gd", "gradient_descent", "stochastic_gradient_descent"), "sgd"),
    },
    near=dict.fromkeys(("adamax", "nadam", "radam"), "adam"),
)
_RULES = within(
    ("hparams",),
    {
        **dict.fromkeys(("optimizer.type", "optimizer"), _OPTIMIZER),
        **dict.fromkeys(("learning_rate", "optimizer.lr"), Rule("learning_rate")),
        **dict.fromkeys(("optimizer.momentum", "optimizer.beta_1"), Rule("momentum")),
        "optimizer.weight_decay": Rule("weight_decay"),
        "gradient_clipping.clipglobalnorm": Rule("clip_norm"),
        "optimizer.clipglobalnorm": Rule("clip_norm"),
        "learning_rate_scheduler.decay": Rule("schedule", {None: "constant", "cosine": "cosine"}),
        "decay": Rule("schedule", {False: "constant"}),
        "learning_rate_scheduler.warmup_fraction": Rule("warmup"),
        "batch_size": Rule("batch_size"),
        "epochs": Rule("epochs"),
        "early_stop": Rule("patience"),
        "dropout_rate": Rule("dropout"),
    },
)


def carry_trainer(columns: list[Column], draft: Draft) -> dict[str, Rule]:
    """Returns the rules for its keys."""
    given = below(draft.settings, "training") | below(draft.settings, "trainer")
    if "early_stop" in given and given["early_stop"].value == -1:  # never, as by default
        draft.carry(given.pop("early_stop"))
    apply(_RULES, given, draft)
    optimizer, momentum = draft.get(("hparams", "optimizer")), ("hparams", "momentum")
    if optimizer in ("sgd", "rmsprop") and draft.get(momentum) is None:
        draft.put(momentum, 0.0)  # ours would make the steps ten times as long
    if optimizer is None and draft.get(("hparams", "weight_decay")):
        draft.put(("hparams", "optimizer"), "adam")  # to adamw, the same number means far less
    metric, feature = given.get("validation_metric"), given.get("validation_field")
    if metric and metric.value:
        with draft.carrying(metric, feature):
            draft.take(("problem", "metric"), goal_of(metric, feature, columns, draft)[0])
    return _RULES


_KINDS = {
    "random": "random",
    "stratify": "stratified",
    "fixed": "column",
    "datetime": "time",
    "hash": "group",
}


def carry_split(draft: Draft) -> None:
    given = below(draft.settings, "preprocessing")
    kind, column = given.get("split.type"), given.get("split.column")
    if kind:
        with draft.carrying(kind, column if word_of(kind) != "random" else None):
            _carry_kind(word_of(kind), column, draft)
    elif word_of(stratify := given.get("stratify")):
        with draft.carrying(stratify):
            _carry_kind("stratify", stratify, draft)
    # In 0.4 a column named split is used unless this is set. Here it never is, unless named.
    if "force_split" in given and given["force_split"].value is True:
        draft.carry(given["force_split"])
    shares = given.get("split.probabilities") or given.get("split_probabilities")
    if shares and word_of(kind) != "fixed":
        with draft.carrying(shares):
            _carry_shares(shares, draft)


def _carry_kind(kind: str | None, column: Setting | None, draft: Draft) -> None:
    if kind not in _KINDS:
        raise NotCarried("there is no such split")
    name = str(column.value) if column and column.value is not None else None
    if kind not in ("random", "fixed") and name is None:
        raise NotCarried("it names no column")
    draft.take(("problem", "split"), _KINDS[kind])
    if kind != "random":
        draft.take(("problem", "split_column"), name or "split")


def _carry_shares(setting: Setting, draft: Draft) -> None:
    shares = setting.value if isinstance(setting.value, list) else []
    are_numbers = len(shares) == 3 and all(type(share) in (int, float) for share in shares)
    if not (are_numbers and shares[0] > 0 and min(shares) >= 0 and abs(sum(shares) - 1) < 1e-3):
        raise NotCarried("they must be three shares that add up to 1")
    _, validation, test = shares
    draft.take(("problem", "test_fraction"), test)
    if validation:
        draft.take(("problem", "validation_fraction"), validation)
    else:
        draft.take(("problem", "validation_fraction"), round((1 - test) / 10, 3))
        draft.changes[setting] = "a run needs a validation split"


_NAMES = {
    "roc_auc": "auc",
    "root_mean_squared_error": "rmse",
    "mean_squared_error": "rmse",  # which ranks alike
    "mean_absolute_error": "mae",
}


def goal_of(
    metric: Setting | None, feature: Setting | None, columns: list[Column], draft: Draft
) -> tuple[str, str]:
    """The name and its direction, for a metric of an output feature or of `combined`."""
    outputs = {column.feature: column for column in columns if column.is_output}
    theirs = word_of(metric) or "loss"
    wanted = str(feature.value) if feature and feature.value is not None else "combined"
    if wanted != "combined" and wanted not in outputs:
        raise NotCarried(f"there is no output {wanted}")
    if theirs == "loss":
        if wanted != "combined" and len(outputs) > 1:
            raise NotCarried("there is only the loss of all outputs together")
        return "loss", "minimize"
    name = _NAMES.get(theirs, theirs)
    for column in [outputs[wanted]] if wanted in outputs else outputs.values():
        if direction := draft.schema(column.section).metrics.get(name):
            return name if len(outputs) == 1 else f"{column.name}/{name}", direction
    raise NotCarried(f"that output has no metric {theirs}")
