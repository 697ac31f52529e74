import itertools
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from tpuexp.registry.features.sequence.decoder import TokenDecoder
from tpuexp.registry.features.sequence.text import SequenceInput
from tpuexp.registry.features.sequence.tokens import END, FIRST
from tpuexp.testing import check_contract

from commands import composed, result_of, rows_of, tpuexp
from made_tables import mixed_rows, save_table, table

STEPS = 3


def same(tensor):
    return tensor


@pytest.mark.parametrize("encoder", ["bag", "cnn", "rnn", "transformer"])
def test_padding_never_reaches_an_encoding_and_only_a_bag_ignores_order(encoder):
    keras.utils.set_random_seed(0)
    feature = SequenceInput(encoder=encoder, vocabulary=list("abc"), length=7, width=8)
    tokens = keras.Input(feature.shape, dtype="int32")
    model = keras.Model(tokens, feature.encode(tokens, SimpleNamespace(dropout=same)))
    batch = np.array([[3, 4, 5, END, 0, 0, 0, 0], [5, 3, 4, END, 0, 0, 0, 0]])
    before = tf.function(model)(batch).numpy()  # as a graph, which oneDNN rewrites
    assert np.allclose(before[0], before[1], atol=1e-6) == (encoder == "bag")
    embedding = next(layer for layer in model.layers if getattr(layer, "input_dim", 0) == 6)
    embedding.embeddings.assign(np.r_[np.full((1, 8), 9), embedding.embeddings.numpy()[1:]])
    np.testing.assert_allclose(model(batch), before, atol=1e-5)


def decoder_and_memory(beam_size):
    keras.utils.set_random_seed(0)
    decoder = TokenDecoder(FIRST + 2, STEPS, width=8, depth=2, heads=2, beam_size=beam_size)
    random = np.random.default_rng(0)
    memory = random.normal(size=(12, 4, 8)).astype("float32")
    real = (np.arange(4) < random.integers(1, 5, (12, 1))).astype("float32")
    decoder.build(memory.shape)
    for weight in decoder.weights:
        if len(weight.shape) > 1:
            weight.assign(random.normal(0, 0.6, weight.shape))
    return decoder, memory, real


def log_probabilities(decoder, memory, real, targets):
    return keras.ops.log_softmax(decoder.teacher_forced(memory, real, targets, same)).numpy()


def test_greedy_decoding_with_its_cache_agrees_with_teacher_forcing():
    decoder, memory, real = decoder_and_memory(1)
    written = decoder(memory, real).numpy()
    best = log_probabilities(decoder, memory, real, written)[..., END:].argmax(axis=-1) + END
    assert (best == written)[written > 0].all() and len(np.unique(written, axis=0)) > 1


def test_a_wide_beam_finds_what_trying_every_sequence_finds():
    decoder, memory, real = decoder_and_memory(16)
    bodies = (body for n in range(STEPS + 1) for body in itertools.product((3, 4), repeat=n))
    every = np.array([[*body, END, 0, 0][:STEPS] for body in bodies], "int32")
    ranks = []
    for tokens in every:
        logs = log_probabilities(decoder, memory, real, np.tile(tokens, (12, 1)))[
            :, range(STEPS), tokens
        ]
        ranks.append(logs[:, tokens > 0].sum(axis=1) / ((5 + np.sum(tokens > 0)) / 6) ** 0.6)
    written = decoder(memory, real).numpy()
    assert (written == every[np.argmax(ranks, axis=0)]).all()
    assert (written != decoder_and_memory(1)[0](memory, real).numpy()).any()


def reversals(count, seed):
    random = np.random.default_rng(seed)
    words = [random.choice(list("abcdef"), random.integers(2, 6)) for _ in range(count)]
    return [{"word": " ".join(word), "back": " ".join(word[::-1]).upper()} for word in words]


def test_the_hparams_set_shapes_the_transformer_unless_a_key_does():
    arguments = table(save_table("t.csv", reversals(200, 0)), "back")
    tiny = composed(*arguments).experiment.model
    base = composed(*arguments, "hparams=transformer_base", "model.depth=3").experiment.model
    assert (tiny.name, tiny.width, base.width, base.depth) == ("transformer", 128, 512, 3)


@pytest.mark.slow
def test_a_transformer_learns_to_reverse_and_its_saved_model_generates_the_datas_symbols():
    arguments = table(save_table("t.csv", reversals(1500, 0)), "back")
    small = ("model.width=32", "model.depth=1", "model.beam_size=2", "hparams.dropout=0")
    quick = ("hparams.epochs=12", "hparams.batch_size=32", "hparams.learning_rate=0.01")
    tpuexp(*arguments, *small, *quick, "problem.validation_fraction=0.04", "out=run").succeeded()
    assert result_of("run")["metric"] == "sequence_accuracy" and result_of("run")["value"] > 0.8
    new = reversals(20, 1)
    tpuexp("predict", "run", save_table("new.csv", new), "-o", "p.csv").succeeded()
    assert sum(a["back"] == b["back"] for a, b in zip(rows_of("p.csv"), new, strict=True)) > 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "model=wide_deep problem.features.member.type=category "
        "problem.features.size.encoder=periodic",
        "model=transformer model.depth=1 model.width=16 problem.target=[review,liked]",
        "model=linear problem.inputs=[review,history] problem.features.review.encoder=rnn "
        "problem.features.review.depth=1 problem.features.history.encoder=transformer",
    ],
)
def test_each_model_keeps_the_contract_on_mixed_inputs(overrides):
    check_contract(
        *table(save_table("t.csv", mixed_rows(100)), "price"), *overrides.split(), xla=False
    )
