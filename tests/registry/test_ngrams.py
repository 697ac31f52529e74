import json
from pathlib import Path

import numpy as np
import pytest

from tpuexp.registry.features.sequence.text import TextInput

from commands import prepared, rows_of, tpuexp
from made_tables import save_table, table

STEMS = {"pay": ("transfer", "withdraw", "deposit"), "ship": ("deliver", "dispatch", "return")}


def requests(endings):
    rows = [
        {"said": f"about the {stem}{ending} {'today ' * n}please", "kind": kind}
        for kind, stems in STEMS.items()
        for stem in stems
        for ending in endings
        for n in range(4)
    ]
    return save_table(f"texts{len(endings)}.csv", rows)


def texts():
    return *table(requests(["", "s", "ed"]), "kind"), "problem.features.said.type=text"


def test_the_ids_are_those_that_an_export_describes():
    import tensorflow as tf

    feature = TextInput(encoder="ngrams", length=2, buckets=10**6)
    given = ["Ab, cut", "жук", None]
    parsed = feature.parse([feature.store(text) for text in given]).numpy()
    wanted = [
        "ab",
        ",",
        "ab\x1f,",
        " ab",
        "ab ",
        "b ,",
        " , ",
        " ab ",
        "ab ,",
        "b , ",
        " ab ,",
        "ab , ",
    ]
    ids = tf.strings.to_hash_bucket_fast(wanted, 10**6).numpy() + 1
    assert parsed[0].tolist() == [*ids, *[0] * (40 - len(ids))]
    assert np.count_nonzero(parsed, axis=1).tolist()[1:] == [1 + 3 + 2 + 1, 0]
    np.testing.assert_equal(feature.parse_raw(tf.constant([*given[:2], ""])).numpy(), parsed)


@pytest.mark.parametrize(
    ("override", "has_ngrams"),
    [
        ("model=auto", True),
        ("model=transformer", False),
        ("problem.features.said.encoder=cnn", False),
        ("problem.data_rules=1", False),
    ],
)
def test_they_are_the_default_where_the_order_of_words_is_not_needed(override, has_ngrams):
    assert prepared(*texts(), override).features.inputs["said"].has_ngrams == has_ngrams


@pytest.mark.slow
def test_words_that_training_never_saw_are_read_by_their_letters():
    tpuexp(*texts(), "hparams.epochs=40", "problem.metric=loss", "out=run").succeeded()
    new = requests(["ing"])
    tpuexp("predict", "run", new, "-o", "p.csv").succeeded()
    assert [row["kind"] for row in rows_of("p.csv")] == [row["kind"] for row in rows_of(new)]
    tpuexp(*texts(), "model=transformer", "problem.features.said.encoder=ngrams").refused(
        "no order"
    )


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["cnn", "ngrams"])
def test_a_run_that_starts_from_another_keeps_its_encoder(encoder):
    once = "hparams.epochs=1"
    tpuexp(*texts(), f"problem.features.said.encoder={encoder}", once, "out=first").succeeded()
    other = *table(requests(["ing", "er"]), "kind"), once, "hparams.initial_weights=first"
    tpuexp(*other, "out=second").succeeded()
    manifest = json.loads(Path("second/manifest.json").read_text())
    assert manifest["data"]["features"]["inputs"]["said"]["encoder"] == encoder
