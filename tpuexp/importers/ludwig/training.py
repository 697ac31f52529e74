"""Converts Ludwig's combiner to a model, its trainer to hparams, and its split and metrics."""

from tpuexp.importers.draft import Draft, Rule, Setting, Unsupported, in_section, string_value
from tpuexp.importers.ludwig import forecast
from tpuexp.importers.ludwig.features import SEQUENCE_TYPES, Column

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


def convert_model(columns: list[Column], draft: Draft) -> dict[str, Rule]:
    """Choose the model from the combiner or an image encoder, and return the combiner's rules."""
    given = draft.section("combiner")
    combiner = given.get("type") or given.get("")
    inputs = [column for column in columns if not column.is_output]
    generates = any(column.is_output and column.type in ("text", "sequence") for column in columns)
    if images := [column for column in inputs if column.type == "image"]:
        for image in images:
            _convert_image_encoder(image.given, draft)
    elif generates and any(column.type in SEQUENCE_TYPES for column in inputs):
        draft.put(_NAME, "transformer")
    elif string_value(combiner) in (None, "concat"):
        layers = given.get("num_fc_layers")
        swept = draft.section("hyperopt", "parameters")
        is_swept = "combiner.num_fc_layers" in swept
        is_linear = layers and layers.value == 0 and not is_swept and not _fc_layers(given)
        draft.put(_NAME, "linear" if is_linear else "mlp")
        if is_linear:
            draft.mark_converted(layers)
    elif combiner:
        with draft.converting(combiner):
            _choose_model(_COMBINERS, combiner, draft)
    if string_value(combiner) == "concat":
        draft.mark_converted(combiner)
    rules = in_section(_MODEL, _COMBINER_RULES.get(draft.get(_NAME), {}) | _DROPOUT)
    if draft.get(_NAME) == "mlp" and (listed := _fc_layers(given)):
        _convert_layers(listed, draft)
    draft.apply(rules, given)
    return rules


def _choose_model(rule: Rule, setting: Setting, draft: Draft) -> None:
    name, is_same = rule.translate(setting.value)
    if draft.get(_NAME) not in (None, name):
        raise Unsupported(f"all images share the model {draft.get(_NAME)}")
    draft.put(_NAME, name)
    if not is_same:
        draft.changes[setting] = f"the nearest is the model {name}"


def _convert_image_encoder(given: dict[str, Setting], draft: Draft) -> None:
    if not (encoder := given.get("encoder.type")):
        return
    with draft.converting(encoder):
        _choose_model(_IMAGE_ENCODERS, encoder, draft)
        rules = {
            "encoder.model_variant": Rule("variant", same=_VARIANTS.get(encoder.value, {})),
            "encoder.resnet_size": Rule("variant"),
            "encoder.use_pretrained": Rule("weights", same={True: "imagenet", False: "none"}),
            "encoder.trainable": Rule("unfreeze", {True: "all", False: 0}, section=("hparams",)),
            "encoder.num_conv_layers": Rule("depth"),
            "encoder.num_filters": Rule("width"),
        }
        draft.apply(in_section(_MODEL, rules), given)
        if encoder.value == "mobilenetv3" and not draft.get(("model", "variant")):
            draft.put(("model", "variant"), "v3small")


def _fc_layers(given: dict[str, Setting]) -> Setting | None:
    layers = given.get("fc_layers")
    return layers if layers and layers.value and isinstance(layers.value, list) else None


def _convert_layers(layers: Setting, draft: Draft) -> None:
    first = layers.value[0] if isinstance(layers.value[0], dict) else {}
    with draft.converting(layers):
        if width := first.get("output_size") or first.get("fc_size"):
            draft.put_validated(("model", "width"), width)
        draft.put_validated(("model", "depth"), len(layers.value))
        draft.changes[layers] = "only the number of layers and the size of the first"


_OPTIMIZER = Rule(
    "optimizer",
    same={
        **{name: name for name in ("adam", "adamw", "sgd", "rmsprop")},
        **dict.fromkeys(("gd", "gradient_descent", "stochastic_gradient_descent"), "sgd"),
    },
    near=dict.fromkeys(("adamax", "nadam", "radam"), "adam"),
)
_TRAINER_RULES = in_section(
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


def convert_trainer(columns: list[Column], draft: Draft) -> dict[str, Rule]:
    """Convert the section `trainer`, which 0.4 calls `training`, and return its rules."""
    given = draft.section("training") | draft.section("trainer")
    if "early_stop" in given and given["early_stop"].value == -1:  # never, which is our default
        draft.mark_converted(given.pop("early_stop"))
    draft.apply(_TRAINER_RULES, given)
    optimizer, momentum = draft.get(("hparams", "optimizer")), ("hparams", "momentum")
    if optimizer in ("sgd", "rmsprop") and draft.get(momentum) is None:
        draft.put(momentum, 0.0)  # our default would make the steps ten times as large
    if optimizer is None and draft.get(("hparams", "weight_decay")):
        draft.put(("hparams", "optimizer"), "adam")  # in adamw, that number would decay far less
    metric, feature = given.get("validation_metric"), given.get("validation_field")
    if metric and metric.value:
        with draft.converting(metric, feature):
            name, _ = translate_metric(metric, feature, columns, draft)
            draft.put_validated(("problem", "metric"), name)
    return _TRAINER_RULES


_SPLITS = {
    "random": "random",
    "stratify": "stratified",
    "fixed": "column",
    "datetime": "time",
    "hash": "group",
}


def convert_split(draft: Draft) -> None:
    given = draft.section("preprocessing")
    kind, column = given.get("split.type"), given.get("split.column")
    if forecast.is_forecast(draft):
        if kind:
            with draft.converting(kind, column):
                forecast.convert_time(kind, column, draft)
    elif kind:
        with draft.converting(kind, column if string_value(kind) != "random" else None):
            _convert_split_type(string_value(kind), column, draft)
    elif string_value(stratify := given.get("stratify")):
        with draft.converting(stratify):
            _convert_split_type("stratify", stratify, draft)
    # Unless this is set, 0.4 uses a column named split. We use one only when told to.
    if "force_split" in given and given["force_split"].value is True:
        draft.mark_converted(given["force_split"])
    fractions = given.get("split.probabilities") or given.get("split_probabilities")
    if fractions and string_value(kind) != "fixed":
        with draft.converting(fractions):
            _convert_fractions(fractions, draft)


def _convert_split_type(kind: str | None, column: Setting | None, draft: Draft) -> None:
    if kind not in _SPLITS:
        raise Unsupported("there is no such split")
    name = str(column.value) if column and column.value is not None else None
    if kind not in ("random", "fixed") and name is None:
        raise Unsupported("it names no column")
    draft.put_validated(("problem", "split"), _SPLITS[kind])
    if kind != "random":
        draft.put_validated(("problem", "split_column"), name or "split")


def _convert_fractions(setting: Setting, draft: Draft) -> None:
    fractions = setting.value if isinstance(setting.value, list) else []
    are_numbers = len(fractions) == 3 and all(type(x) in (int, float) for x in fractions)
    are_positive = are_numbers and fractions[0] > 0 and min(fractions) >= 0
    if not (are_positive and abs(sum(fractions) - 1) < 1e-3):
        raise Unsupported("they must be three fractions that add up to 1")
    _, validation, test = fractions
    draft.put_validated(("problem", "test_fraction"), test)
    if validation:
        draft.put_validated(("problem", "validation_fraction"), validation)
    else:
        draft.put_validated(("problem", "validation_fraction"), round((1 - test) / 10, 3))
        draft.changes[setting] = "a run needs a validation split"


_METRICS = {
    "roc_auc": "auc",
    "root_mean_squared_error": "rmse",
    "mean_squared_error": "rmse",  # it ranks models in the same order
    "mean_absolute_error": "mae",
}


def translate_metric(
    metric: Setting | None, feature: Setting | None, columns: list[Column], draft: Draft
) -> tuple[str, str]:
    """Return our name and the direction of a metric of an output feature, or of `combined`."""
    outputs = {column.feature: column for column in columns if column.is_output}
    theirs = string_value(metric) or "loss"
    wanted = str(feature.value) if feature and feature.value is not None else "combined"
    if "." in theirs:  # a path in Ludwig's results, as in validation.combined.loss
        split, _, rest = theirs.partition(".")
        wanted, _, theirs = rest.rpartition(".")
        if split != "validation":
            raise Unsupported("scores are compared only on the validation split")
    if wanted != "combined" and wanted not in outputs:
        raise Unsupported(f"there is no output {wanted}")
    if theirs == "loss":
        if wanted != "combined" and len(outputs) > 1:
            raise Unsupported("there is only the loss of all outputs together")
        return "loss", "minimize"
    name = _METRICS.get(theirs, theirs)
    for column in [outputs[wanted]] if wanted in outputs else outputs.values():
        if direction := draft.schema(column.section).metrics.get(name):
            return name if len(outputs) == 1 else f"{column.name}/{name}", direction
    raise Unsupported(f"that output has no metric {theirs}")
