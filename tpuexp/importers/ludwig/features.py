"""Converts Ludwig's features to table columns, with their encoders, decoders and losses."""

from dataclasses import dataclass

from tpuexp.catalog.lookup import INPUT, OUTPUT, entries
from tpuexp.core.errors import UserError
from tpuexp.importers.draft import Draft, Rule, Setting, Unsupported, in_section, string_value
from tpuexp.importers.ludwig import forecast
from tpuexp.typing import JsonObject

FEATURE_LISTS = ("input_features", "output_features")

OLD_TYPES = {"numerical": "number"}
_NEAR_TYPES = {"bag": "set"}
# In 0.4, any other key of a feature belongs to its encoder or decoder.
_OWN_KEYS = {"name", "type", "column", "active", "preprocessing", "encoder", "decoder", "loss"}
_OLD_NAMES = {
    "encoder": "encoder.type",
    "decoder": "decoder.type",
    "loss": "loss.type",
    "weight": "loss.weight",
    "preprocessing.sequence_length_limit": "preprocessing.max_sequence_length",
}


@dataclass(frozen=True)
class Column:
    name: str
    feature: str
    """Ludwig's name for it, by which other sections of the config refer to it."""
    type: str
    ludwig_type: str
    is_output: bool
    given: dict[str, Setting]
    """Its settings by their current keys, including the defaults for its type."""

    @property
    def section(self) -> tuple[str, str, str]:
        return "problem", "features", self.name

    def current_key(self, key: str) -> str:
        return _current_key(key, self.is_output, string_value(self.given.get("encoder.level")))


def convert_columns(config: JsonObject, draft: Draft) -> list[Column]:
    """Set the problem's targets, inputs and feature types, and return the columns."""
    outputs = (draft.section("output_features", n) for n in range(len(config["output_features"])))
    if any(_is_forecast_output(own, draft) for own in outputs):
        draft.put(("problem", "name"), "forecast")
    columns: dict[str, Column] = {}
    for listing, key in (("output_features", "target"), ("input_features", "inputs")):
        names, reason = [], "none is active"
        for index in range(len(config[listing])):
            own = draft.section(listing, index)
            if not _is_active(own):
                draft.mark_converted(*own.values())
                continue
            try:
                column = _parse_column(own, f"{listing}[{index}]", key == "target", draft)
                if column.name in columns:
                    raise Unsupported("a column can be only one feature")
            except Unsupported as error:
                reason = str(error)
                draft.reasons |= dict.fromkeys(own.values(), reason)
                continue
            columns[column.name] = column
            names.append(column.name)
            draft.mark_converted(*(own.get(name) for name in ("name", "type", "column", "active")))
            if column.type != column.ludwig_type:
                draft.changes[own["type"]] = f"the nearest is {column.type}"
        if not names:
            raise UserError(f"None of the {listing} can be carried over: {reason}.")
        are_windows = key == "inputs" and forecast.is_forecast(draft)
        draft.put(("problem", key), forecast.column_names(names) if are_windows else names)
    for column in columns.values():
        draft.put((*column.section, "type"), column.type)
    return list(columns.values())


def _is_active(own: dict[str, Setting]) -> bool:
    return "active" not in own or own["active"].value is not False


def _is_forecast_output(own: dict[str, Setting], draft: Draft) -> bool:
    if not _is_active(own) or string_value(own.get("type")) != "timeseries":
        return False
    return forecast.has_steps(_type_defaults("timeseries", True, draft) | own, forecast.HORIZON)


def _parse_column(own: dict[str, Setting], place: str, is_output: bool, draft: Draft) -> Column:
    feature = _required_name(own, "name", place)
    written_type = _required_name(own, "type", place)
    ludwig_type = OLD_TYPES.get(written_type, written_type)
    kind = OUTPUT if is_output else INPUT
    if (type_name := _NEAR_TYPES.get(ludwig_type, ludwig_type)) not in entries(kind):
        raise Unsupported(f"there is no {kind} {ludwig_type}")
    has_column = "column" in own and own["column"].value is not None
    name = _required_name(own, "column", place) if has_column else feature
    level = string_value(own.get("level"))
    given = _type_defaults(ludwig_type, is_output, draft) | own
    given = {_current_key(key, is_output, level): setting for key, setting in given.items()}
    if forecast.is_forecast(draft):
        name = forecast.feature_name(name, type_name, given, is_output=is_output)
    return Column(name, feature, type_name, ludwig_type, is_output, given)


def _required_name(own: dict[str, Setting], key: str, place: str) -> str:
    value = own[key].value if key in own else None
    if type(value) not in (str, int) or value == "":
        raise UserError(f"{place} needs a {key}. Quote it, so that YAML reads it as text.")
    return str(value)


def _type_defaults(ludwig_type: str, is_output: bool, draft: Draft) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name in (ludwig_type, *(old for old, new in OLD_TYPES.items() if new == ludwig_type)):
        old = draft.section("preprocessing", name)
        found |= {f"preprocessing.{key}": setting for key, setting in old.items()}
        found |= draft.section("defaults", name)
    other_role = ("encoder",) if is_output else ("decoder", "loss")
    return {key: setting for key, setting in found.items() if not key.startswith(other_role)}


def _current_key(key: str, is_output: bool, level: str | None) -> str:
    # 0.4 has each key of a text feature twice, as in word_most_common and char_most_common.
    key = key.replace(f"preprocessing.{level or 'word'}_", "preprocessing.")
    key = _OLD_NAMES.get(key, key)
    if key.partition(".")[0] in _OWN_KEYS:
        return key
    if key == "level":
        return "encoder.level"
    return f"{'decoder' if is_output else 'encoder'}.{key}"


SEQUENCE_TYPES = ("text", "sequence", "timeseries", "audio")

_HPARAMS = ("hparams",)
_SEQUENCE_ENCODER = Rule(
    "encoder",
    same={"embed": "bag", "stacked_cnn": "cnn", "rnn": "rnn", "transformer": "transformer"},
    near={
        **dict.fromkeys(("parallel_cnn", "stacked_parallel_cnn"), "cnn"),
        **{"cnnrnn": "rnn", "tf_idf": "bag", "dense": "dense"},
    },
)
_ENCODERS = {
    "number": Rule(
        "encoder",
        same={"passthrough": "standard", "ple": "piecewise", "periodic": "periodic"},
        near={"bins": "piecewise"},
    ),
    "category": Rule(
        "encoder", same={"dense": "embedding", "onehot": "one_hot", "sparse": "one_hot"}
    ),
    "set": Rule("encoder", same={"embed": "embedding"}),
    "vector": Rule("encoder", same={"passthrough": "standard", "dense": "dense"}),
    **dict.fromkeys(SEQUENCE_TYPES, _SEQUENCE_ENCODER),
}
_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "state_size", "num_filters"), Rule("width")),
    "embedding_size": Rule("width"),
    **dict.fromkeys(("num_layers", "num_conv_layers", "num_stacked_layers"), Rule("depth")),
    "num_heads": Rule("heads"),
}
_SEPARATORS = {"space": "space", "comma": "comma", "underscore": "_", "characters": "none"}
_WORDS = ("space", "english_tokenize", "multi_tokenize", "sentencepiece", "hf_tokenizer")
_TOKENIZERS = {
    "text": Rule(
        "tokens",
        same={"space_punct": "words", "characters": "characters"},
        near=dict.fromkeys(_WORDS, "words"),
    ),
    "sequence": Rule("separator", same=_SEPARATORS),
    "set": Rule("separator", same=_SEPARATORS),
}
# A rule applies only to the feature types that have its key.
_RULES = {
    "encoder.level": Rule("tokens", same={"word": "words", "char": "characters"}),
    "encoder.num_bins": Rule("bins"),
    "encoder.sigma": Rule("frequency"),
    "encoder.dropout": Rule("dropout", section=_HPARAMS),
    "decoder.beam_width": Rule("beam_size"),
    "decoder.threshold": Rule("threshold"),
    "decoder.calibration": Rule("calibration"),
    "preprocessing.normalization": Rule("transform", same={"log1p": "log1p"}),
    "preprocessing.lowercase": Rule("lowercase"),
    "preprocessing.sequence_length": Rule("length"),
    "preprocessing.max_sequence_length": Rule("length"),
    "preprocessing.timeseries_length_limit": Rule("length"),
    "preprocessing.vector_size": Rule("size"),
    "preprocessing.height": Rule("size"),
    "preprocessing.width": Rule("size"),
    "preprocessing.num_channels": Rule("channels"),
    "preprocessing.resize_method": Rule(
        "resize", same={"interpolate": "stretch"}, near={"crop_or_pad": "crop"}
    ),
    "preprocessing.audio_file_length_limit_in_s": Rule("seconds"),
    "preprocessing.num_filter_bands": Rule("bands"),
    "preprocessing.audio_feature.num_filter_bands": Rule("bands"),
    "preprocessing.fallback_true_label": Rule("positive"),
    "loss.weight": Rule("weight"),
    "loss.type": Rule(
        "objective",
        same={"mean_squared_error": "squared", "mean_absolute_error": "absolute", "huber": "huber"},
        near={"root_mean_squared_error": "squared"},
    ),
    "loss.labels_smoothing": Rule("label_smoothing", section=_HPARAMS),
    "loss.class_weights": Rule("class_weights", section=_HPARAMS),
}
_GENERATED = {
    "decoder.type": "transformer_generator",
    "loss.type": "sequence_softmax_cross_entropy",
}
# What tpuexp always does for a type, so that these settings need no key.
_IMPLIED = {
    "binary": {"encoder.type": "passthrough", "loss.type": "binary_weighted_cross_entropy"},
    "category": {"decoder.type": "classifier", "loss.type": "softmax_cross_entropy"},
    "number": {"decoder.type": "regressor"},
    "set": {"decoder.type": "classifier", "loss.type": "sigmoid_cross_entropy"},
    "vector": {"decoder.type": "projector"},
    "timeseries": {"decoder.type": "projector"},
    "date": {"encoder.type": "wave"},
    "audio": {"preprocessing.type": "fbank"},
    "text": _GENERATED,
    "sequence": _GENERATED,
}
_REASONS = {
    "preprocessing.missing_value_strategy": "each feature type handles missing values itself",
    "preprocessing.normalization": "numbers are always centred and scaled",
    forecast.WINDOW: "only the inputs of a forecast are cut into windows",
    forecast.HORIZON: "only a timeseries output has a horizon",
}


def feature_rules(column: Column, draft: Draft) -> dict[str, Rule]:
    """Return the rule for each of the feature's Ludwig keys."""
    part = "decoder" if column.is_output else "encoder"
    rules = {f"{part}.{key}": rule for key, rule in _SIZES.items()}
    if _is_encoded_by_model(column, draft):
        rules = in_section(("model",), rules)
    elif not column.is_output:
        if column.type in _ENCODERS:
            rules = {"encoder.type": _ENCODERS[column.type], **rules}
        if column.type in ("number", "vector"):
            rules["encoder.output_size"] = Rule("width")
    if column.type in _TOKENIZERS:
        rules["preprocessing.tokenizer"] = _TOKENIZERS[column.type]
    limit = "max_values" if column.type == "category" else "max_tokens"
    rules |= _RULES | {"preprocessing.most_common": Rule(limit)}
    if forecast.is_forecast(draft):  # whose lengths are the window and the horizon
        rules = {theirs: rule for theirs, rule in rules.items() if rule.name != "length"}
        rules |= {} if column.is_output else forecast.WINDOW_RULES
    return in_section(column.section, rules)


def _is_encoded_by_model(column: Column, draft: Draft) -> bool:
    is_sequence = column.type in SEQUENCE_TYPES and not column.is_output
    return is_sequence and draft.get(("model", "name")) == "transformer"


def convert_features(columns: list[Column], draft: Draft) -> None:
    for column in columns:
        given = column.given
        draft.apply(feature_rules(column, draft), given)
        if column.is_output:
            draft.apply(forecast.HORIZON_RULES, given)
        for key, value in _IMPLIED.get(column.type, {}).items():
            if string_value(given.get(key)) == value:
                draft.mark_converted(given[key])
        if string_value(given.get("decoder.type")) == "generator":
            draft.mark_converted(given["decoder.type"])
            draft.changes[given["decoder.type"]] = "the decoder is a Transformer"
        if _is_encoded_by_model(column, draft) and (encoder := given.get("encoder.type")):
            draft.mark_converted(encoder)
            if encoder.value != "transformer":
                draft.changes[encoder] = "the Transformer's own encoder is used"
    for column in columns:  # after them all, since a default may be converted for any
        for key, reason in _REASONS.items():
            if key in column.given and column.given[key] not in draft.converted:
                draft.reasons.setdefault(column.given[key], reason)
