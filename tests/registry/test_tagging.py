"""Tagging: CoNLL files and paired lists, entity F1, and the run through to its exports."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.registry.features.sequence.entities import entities_in_words, find_entities

from commands import prepared, result_of, rows_of, tpuexp, write
from made_tables import as_conll, save_table, tagged_sentences
from samples import records_of

CONLL = "problem=table", "problem.path=train.conll", "problem.target=tags"
SMALL = "problem.features.tokens.length=12", "problem.features.tokens.width=16"


def stored(*arguments):
    data = prepared(*arguments)
    rows = [sorted(map(str, record.values())) for record in records_of(data.splits["train"])]
    return [f.name for f in data.features.all.values()], [
        [v for v in r if "row " not in v] for r in rows
    ]


def spans(tags):
    """The entities of BIO tags, by a regular expression over the whole sentence."""
    text = "".join(f"{tag} " for tag in tags)
    found = re.finditer(r"[BI]-(\S+) (I-\1 )*", text)
    return {(text.count(" ", 0, m.start()), text.count(" ", 0, m.end()) - 1, m[1]) for m in found}


@given(st.lists(st.sampled_from(["O", "B-a", "I-a", "B-b", "I-b"]), max_size=8))
def test_entities_are_the_spans_of_the_tags(tags):
    names = ["B-a", "I-a", "O", "B-b", "I-b"]
    ids = [names.index(tag) + 1 for tag in tags] + [0] * (8 - len(tags))
    found = find_entities(np.array([ids, ids]), names)
    own = {(first, last, " a b"[kind]) for row, first, last, kind in found.tolist() if row}
    assert own == spans(tags) and len(found) == 2 * len(own)


def test_other_schemes_mark_entities_too():
    names = ["O", "B-a", "E-a", "S-a", "PER"]
    found = find_entities(np.array([[2, 3, 4, 4, 1, 5, 5, 0]]), names)
    assert found[:, 1:3].tolist() == [[0, 1], [2, 2], [3, 3], [5, 6]]
    assert entities_in_words("vwxyz", ["B-a", "E-a", "O", "PER", "PER"]) == "v w (a), y z (PER)"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tab.conll", lambda text: text.replace("\n\n", "\n\t\n")),
        ("windows.conll", lambda text: "\ufeff" + text.replace("\n", "\r\n")),
        ("spaces.txt", lambda text: text.replace("\t", "  ").replace("\n\n", "\n \n\n").strip()),
        ("eng.train", lambda text: "-DOCSTART- -X- -X- O\n\n" + text.replace("\t", " NN I-NP ")),
        ("notes.iob2", lambda text: "# id = 0\n" + text.replace("\n\n", "\n\n# next one here\n")),
    ],
)
def test_a_conll_file_as_people_save_it_gives_the_same_examples(name, change):
    text = as_conll(tagged_sentences(30))
    write("train.conll", text)
    Path(name).write_bytes(change(text).encode())
    types, rows = stored(*CONLL)
    assert types == ["tokens", "tags"] and len(rows) == 24
    assert stored("problem=table", f"problem.path={name}", "problem.target=tags") == (types, rows)


@pytest.mark.parametrize("spelled", [json.dumps, str, " ".join, lambda row: str(np.array(row))])
def test_paired_columns_give_the_examples_of_a_conll_file(spelled):
    sentences = tagged_sentences(30)
    write("train.conll", as_conll(sentences))
    save_table("t.csv", [{"tokens": spelled(a), "tags": spelled(b)} for a, b in sentences])
    assert stored("problem=table", "problem.path=t.csv", "problem.target=tags") == stored(*CONLL)


def test_parts_of_speech_in_conll_u_are_scored_by_accuracy():
    lines = []
    for tokens, tags in tagged_sentences(30):
        lines += ["# text = " + " ".join(tokens), "1-2\tboth" + "\t_" * 8]
        for number, (token, tag) in enumerate(zip(tokens, tags, strict=True), 1):
            lines.append(
                f"{number}\t{token}\t{token.lower()}\t{'X' if tag == 'O' else 'PROPN'}" + "\t_" * 6
            )
        lines.append("")
    write("a.conllu", "\n".join(lines))
    features = prepared("problem=table", "problem.path=a.conllu", "problem.target=upos").features
    assert list(features.inputs) == ["tokens"]
    assert list(features.directions()) == ["tag_accuracy", "loss"]


def test_numbered_tags_are_entities_once_they_have_names(notices):
    names = ["O", "B-person", "I-person", "B-place"]
    rows = [
        {"words": json.dumps(a), "ner_tags": [names.index(t) for t in b]}
        for a, b in tagged_sentences(30)
    ]
    arguments = (
        "problem=table",
        f"problem.path={save_table('t.csv', rows)}",
        "problem.target=ner_tags",
    )
    assert "entity_f1" not in prepared(*arguments).features.directions()
    assert any("are numbers, so they are scored one by one" in notice for notice in notices)
    named = prepared(*arguments, f"problem.features.ner_tags.names=[{','.join(names)}]")
    assert "person, place" in named.features.outputs["ner_tags"].describe()


def test_mistakes_are_refused_with_their_line():
    sentences = tagged_sentences(30)
    write("train.conll", "a\tO\nb\n\n" + as_conll(sentences))
    tpuexp("prepare", *CONLL).refused("Line 2 of train.conll")
    rows = [{"text": " ".join(a), "tags": " ".join(b)} for a, b in sentences]
    rows[4]["text"] += " more"
    arguments = "problem=table", f"problem.path={save_table('t.csv', rows)}", "problem.target=tags"
    tpuexp("prepare", *arguments).refused("line 6 of t.csv", "Give each token one tag")
    write("train.conll", as_conll(sentences))
    tpuexp(*CONLL, "model=mlp").refused("model=tagger")


@pytest.mark.slow
def test_a_run_learns_to_tag_and_its_score_is_that_of_its_predictions():
    write("train.conll", as_conll(tagged_sentences(200)))
    random_tags = random.Random(0).choice
    test = tagged_sentences(40, seed=1)
    test[:8] = [
        (a, [random_tags(["O", "B-new", "I-place", "I-person"]) for _ in a]) for a, _ in test[:8]
    ]
    write("test.conll", as_conll(test))
    told = tpuexp(
        *CONLL, *SMALL, "problem.test_path=test.conll", "hparams.learning_rate=0.01", "out=run"
    ).succeeded()
    assert (
        "model=tagger" in told.out and result_of("run")["metrics"]["validation"]["entity_f1"] > 0.9
    )
    write("bare.txt", "\n\n".join("\n".join(tokens) for tokens, _ in test))
    tpuexp("predict", "run", "bare.txt", "-o", "p.csv").succeeded()
    predicted = [json.loads(row["tags"]) for row in rows_of("p.csv")]
    assert list(map(len, predicted)) == [len(tokens) for tokens, _ in test]
    pairs = [(spans(own), spans(tags)) for own, (_, tags) in zip(predicted, test, strict=True)]
    f1 = 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)
    assert 0.3 < f1 < 0.95
    assert result_of("run")["metrics"]["test"]["entity_f1"] == pytest.approx(f1)
    samples = json.loads(Path("run/findings.json").read_text())["outputs"]["tags"]["samples"]
    named = [own for own in samples if own["truth"].endswith("(person)")]
    assert named and all(o["truth"].split(" (")[0] in o["inputs"]["tokens"] for o in named)
    write("long.conll", "word\n" * 13)
    tpuexp("predict", "run", "long.conll", "-o", "p.csv").refused("13 tokens", "length is 12")


@pytest.mark.slow
def test_folds_of_a_tagger_are_served_from_a_savedmodel_as_predict_gives_them():
    from tpuexp.deploy.serving.service import service_loader

    write("train.conll", as_conll(tagged_sentences(300)))
    recipe = "problem.folds=2", "hparams.learning_rate=0.01", "hparams.batch_size=8"
    tpuexp(*CONLL, *SMALL, *recipe, "out=run").succeeded()
    new = tagged_sentences(12, seed=1)
    tpuexp("predict", "run", write("new.conll", as_conll(new)), "-o", "p.csv").succeeded()
    wanted = [json.loads(row["tags"]) for row in rows_of("p.csv")]
    assert any("B-person" in tags for tags in wanted)
    tpuexp("export", "run", "--format", "savedmodel", "-o", "saved").succeeded()
    for place in ("run", "saved"):
        service = service_loader(place, "cpu", 1)()
        answers = service.predict(service.parse([{"tokens": a} for a, _ in new], ["it"] * len(new)))
        assert [json.loads(answer["tags"]) for answer in answers] == wanted
    assert "Each step lowers" in tpuexp("check", *CONLL, *SMALL, "--tpu", "v5e-8").succeeded().out
