import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.core.errors import UserError
from tpuexp.training.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from tpuexp.training.state import LoopState


def two_checkpoints(folder):
    for step in (1, 2):
        save_checkpoint(folder, Checkpoint(LoopState(step=step), [np.full(9, step, "float32")]))
    return max(folder.glob("*.npz"))


def change_facts(file, change):
    with np.load(file) as stored:
        arrays = dict(stored)
    facts = json.loads(arrays["facts"].tobytes())
    change(facts)
    np.savez(file, **arrays | {"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)})


@given(place=st.floats(0, 1, exclude_max=True), is_cut=st.booleans())
def test_a_damaged_checkpoint_is_set_aside_and_never_misread(place, is_cut, tmp_path_factory):
    newest = two_checkpoints(tmp_path_factory.mktemp("checkpoints"))
    content = bytearray(newest.read_bytes())
    position = int(place * len(content))
    content[position] ^= 0xFF
    content = content[:position] if is_cut else content
    newest.write_bytes(content)
    loaded = load_checkpoint(newest.parent)
    assert (loaded.weights[0] == loaded.loop_state.step).all()
    # A ZIP file has bytes that do not matter, such as its dates.
    kept = newest if loaded.loop_state.step == 2 else newest.with_suffix(".damaged")
    assert kept.read_bytes() == content


def test_damage_that_hides_the_later_entries_counts_as_damage():
    newest = two_checkpoints(Path("checkpoints"))
    content = bytearray(newest.read_bytes())
    content[content.index(b"PK\x01\x02") + 32] = 0xFF  # the length of the first entry's comment
    newest.write_bytes(content)
    assert load_checkpoint(newest.parent).loop_state.step == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda facts: facts.update(format=2), "format 2, from a newer tpuexp"),
        (lambda facts: facts["standing"].update(renamed=1), "intact, but not understood"),
    ],
)
def test_an_intact_checkpoint_that_cannot_be_used_is_refused_and_kept(change, words):
    newest = two_checkpoints(Path("checkpoints"))
    change_facts(newest, change)
    content = newest.read_bytes()
    with pytest.raises(UserError, match=words):
        load_checkpoint(newest.parent)
    assert newest.read_bytes() == content
