import time
from pathlib import Path

import pytest

from commands import QUICK, in_a_process, result_of, tpuexp, write

pytestmark = pytest.mark.forks

SLOW_PARSING = """
import time
import tpuexp
from tpuexp.registry.features.image.image import Image

def parse(self, stored, original=Image.parse):
    import tensorflow as tf

    with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.3) or 0, [], tf.int64)]):
        return tf.identity(original(self, stored))

Image.parse = parse
"""


def test_the_phases_add_up_to_the_commands_time():
    began = time.perf_counter()
    told = tpuexp(*QUICK, "out=run").succeeded().out
    seconds, phases = time.perf_counter() - began, result_of("run")["time"]
    assert sum(phases.values()) <= seconds + 0.01
    assert all(phases[name] > 0 for name in ("start_up", "tracing", "computing", "evaluating"))
    assert "waiting for input" in told and "Starved" not in told


@pytest.mark.slow
def test_slow_input_is_found_and_named():
    write("plugins/slow.py", SLOW_PARSING)
    told = in_a_process("model=linear", "hparams.epochs=3", "out=run").succeeded().out
    phases = result_of("run")["time"]
    assert phases["input"] > phases["computing"] and "Starved input" in told


@pytest.mark.slow
def test_a_profile_holds_the_train_steps():
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    assert (
        "Profile of 20 steps" in tpuexp(*QUICK, "trainer.profile=true", "out=run").succeeded().out
    )
    (file,) = Path("run/tensorboard/plugins/profile").glob("*/*.xplane.pb")
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in XSpace.FromString(file.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    ]
    assert names.count("train") == 20 and any("MatMul" in name for name in names)
