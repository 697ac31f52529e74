import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuexp.registry.features.sequence import tokens
from tpuexp.registry.features.sequence.label_set import SetInput
from tpuexp.registry.tables.parse.lists import StringOps, as_lists_for

LISTS = st.lists(st.text("ab é,;|[]{}()'\"\\\n", min_size=1, max_size=5), max_size=4)
WRITERS = [json.dumps, repr, lambda x: repr(tuple(x)), lambda x: str(np.array(x, object))]
FEATURE = SetInput(separator="list")


def rewritten(cells, feature=FEATURE):
    return as_lists_for(feature, pa.array(cells, pa.string())).to_pylist()


@settings(max_examples=30)
@given(LISTS)
def test_quoted_items_stay_intact(items):
    for cell in rewritten([write(items) for write in WRITERS]):
        assert tokens.items_of(cell, "list") == items


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(LISTS, min_size=10, max_size=10))
def test_a_saved_model_finds_the_same_items(lists):
    import tensorflow as tf

    cells = [write(items) for items in lists for write in WRITERS[1:]]
    cells += ['{a,"b c",NULL}', "[1 2\n 3]", "a b|c", "set()", "", "['a' nan]"]
    ops = StringOps(tf.strings.regex_replace, tf.strings.regex_full_match, tf.where)
    found = tokens.split_items_in_graph(as_lists_for(FEATURE, tf.constant(cells), ops), "list")
    wanted = tokens.split_items(rewritten(cells), "list").to_pylist()
    assert [text.decode() for text in found.numpy()] == wanted


def test_what_is_no_list_is_left_alone():
    cells = ['{"a": 1}', "[[1, 2], [3]]", "['a', 'b", None]
    assert rewritten(cells) == cells
    piped = ["(none)", "[a]|[b]", "{x}"]
    assert rewritten([*piped, "('a' 'b')"], SetInput(separator="|")) == [*piped, "['a','b']"]


def test_a_cell_without_brackets_is_split_as_the_vocabulary_suggests():
    assert rewritten(["Board Game|Puzzle"]) == ['["Board Game","Puzzle"]']
    assert rewritten(["a b"], SetInput(separator="list", vocabulary=["a", "b"])) == ['["a","b"]']
