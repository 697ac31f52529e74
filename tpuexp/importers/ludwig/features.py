"""Converts the encoder, preprocessing, decoder and loss of each Ludwig feature."""

from tpuexp.importers.draft import Draft, Rule, in_section
from tpuexp.importers.ludwig.columns import Column
from tpuexp.importers.settings import string_value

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
    "date": {"encoder.type": "wave"},
    "audio": {"preprocessing.type": "fbank"},
    "text": _GENERATED,
    "sequence": _GENERATED,
}
_REASONS = {
    "preprocessing.missing_value_strategy": "each feature type handles missing values itself",
    "preprocessing.normalization": "numbers are always centred and scaled",
    "preprocessing.window_size": "problem=forecast cuts a series into windows",
    "preprocessing.horizon": "problem=forecast cuts a series into windows",
}


def feature_rules(column: Column, draft: Draft) -> dict[str, Rule]:
    """Return the rule for each of the feature's Ludwig keys."""
    if is_encoded_by_model(column, draft):
        rules = in_section(("model",), {f"encoder.{key}": rule for key, rule in _SIZES.items()})
    elif column.is_output:
        rules = {f"decoder.{key}": rule for key, rule in _SIZES.items()}
    else:
        rules = {f"encoder.{key}": rule for key, rule in _SIZES.items()}
        if column.type in _ENCODERS:
            rules = {"encoder.type": _ENCODERS[column.type], **rules}
        if column.type in ("number", "vector"):
            rules["encoder.output_size"] = Rule("width")
    if column.type in _TOKENIZERS:
        rules["preprocessing.tokenizer"] = _TOKENIZERS[column.type]
    limit = "max_values" if column.type == "category" else "max_tokens"
    return in_section(column.section, rules | _RULES | {"preprocessing.most_common": Rule(limit)})


def is_encoded_by_model(column: Column, draft: Draft) -> bool:
    is_sequence = column.type in SEQUENCE_TYPES and not column.is_output
    return is_sequence and draft.get(("model", "name")) == "transformer"


def convert_features(columns: list[Column], draft: Draft) -> None:
    for column in columns:
        given = column.given
        draft.apply(feature_rules(column, draft), given)
        for key, value in _IMPLIED.get(column.type, {}).items():
            if string_value(given.get(key)) == value:
                draft.mark_converted(given[key])
        draft.reasons |= {given[key]: reason for key, reason in _REASONS.items() if key in given}
        if string_value(given.get("decoder.type")) == "generator":
            draft.mark_changed(given["decoder.type"], "the decoder is a Transformer")
        if is_encoded_by_model(column, draft) and (encoder := given.get("encoder.type")):
            draft.mark_converted(encoder)
            if encoder.value != "transformer":
                draft.changes[encoder] = "the Transformer's own encoder is used"
