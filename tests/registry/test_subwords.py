"""`tokens=subwords`, for a text input and a text output."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuexp.registry.features.sequence.text import TextInput, TextOutput
from tpuexp.registry.features.sequence.tokens import END, FIRST, UNKNOWN

from commands import result_of, rows_of, tpuexp
from made_tables import save_table

SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ra", "si", "tu", "vé", "zo"]
WORDS = ["".join(parts) for parts in itertools.permutations(SYLLABLES, 3)]
TEXTS = [f"{a.title()} (the {b}), 1+1?" for a, b in zip(WORDS, WORDS[::-1], strict=True)]


def fitted(kind, texts=TEXTS, **settings):
    feature = kind(tokens="subwords", **settings)
    halves = (feature.summarize(feature.store_all(own)) for own in (texts[:100], texts[100:]))
    return feature.fit(feature.merge(*halves))


def longest_first(text, vocabulary):
    while text:
        token = max(
            (known for known in vocabulary if text.startswith(known)), key=len, default=text[0]
        )
        yield token
        text = text[len(token) :]


@pytest.fixture(scope="module")
def output():
    return fitted(TextOutput, length=80)


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*SYLLABLES, "the", " ", "(", "+", "?", "Q", "語"]), max_size=12))
def test_a_text_is_split_into_the_longest_known_subwords_and_joined_again(output, parts):
    text = " ".join("".join(parts).split())
    wanted = list(longest_first(f" {text}" if text else "", output.vocabulary))
    assert output.token_lists([text]) == [wanted]
    ids = output.parse([output.store(text)]).numpy()
    known = dict(zip(output.vocabulary, itertools.count(FIRST)))
    assert ids[0, : len(wanted) + 1].tolist() == [*(known.get(t, UNKNOWN) for t in wanted), END]
    if UNKNOWN not in ids:
        assert output.decode(ids) == [text]


def test_the_length_counts_subwords_and_a_savedmodel_reads_text_alike():
    import tensorflow as tf

    feature = fitted(TextInput)
    lengths = sorted(map(len, feature.token_lists(TEXTS)))
    assert " the" in feature.vocabulary and lengths[-10] <= feature.length <= lengths[-1]
    texts = [*TEXTS[:5], "", "Kakalo  ÉÉ 123456"]
    ids = feature.parse(list(map(feature.store, texts))).numpy()
    assert (feature.parse_raw(tf.constant(texts)).numpy() == ids).all()
    assert UNKNOWN not in feature.parse([feature.store("kakakaka zozo")]).numpy()


def test_the_largest_vocabulary_is_still_one_expression():
    words = ["".join(parts) for parts in itertools.product("abcdefghéжзλ語m", repeat=4)]
    feature = fitted(TextOutput, [word.replace("語", "n") for word in words])
    assert len(feature.vocabulary) == 16_000
    assert feature.decode(feature.parse([feature.store("ab жжж")]).numpy()) == ["ab жжж"]


@pytest.mark.slow
def test_a_run_learns_from_parts_of_words_that_it_never_saw_whole():
    rows = [{"word": word, "has": "ka" in word} for word in WORDS]
    data = "problem=table", f"problem.path={save_table('t.csv', rows)}", "problem.target=has"
    keys = "problem.features.word.type=text", "problem.features.word.tokens=subwords"
    tpuexp(*data, *keys, "problem.features.word.max_tokens=40", "out=run").succeeded()
    assert result_of("run")["metrics"]["validation"]["accuracy"] > 0.95
    tpuexp("export", "run", "--format", "savedmodel", "-o", "saved").succeeded()
    new = save_table("new.csv", [{"word": "zozoka"}, {"word": "zozolo"}])
    tpuexp("predict", "run", new, "-o", "p.csv").succeeded()
    assert [row["has"] for row in rows_of("p.csv")] == ["True", "False"]
