import sys
from pathlib import Path

import pytest

import commands
from commands import have_same_weights, in_a_process, write

AUTOTUNING = """
from dataclasses import replace
from commands import composed, prepared
from tpuexp.training import runtime
hardware = runtime.connect(composed("trainer=cpu", "trainer.devices=2").experiment.trainer)
import tensorflow as tf
from tensorflow.python.ops import gen_dataset_ops as ops
from tpuexp.config.hparams import Augmentation
from tpuexp.data.batches import EvaluationBatches, TrainingBatches
from tpuexp.training.engines.tf_replicas import stream_for

def telling(make):
    def told(dataset, *arguments, **options):
        asked = tf.data.Options()._to_proto().FromString(ops.get_options(dataset).numpy())
        is_set = asked.autotune_options.HasField("enabled")
        print("off" if is_set and not asked.autotune_options.enabled else "on")
        return make(dataset, *arguments, **options)
    return told

ops.make_iterator = telling(ops.make_iterator)
ops.multi_device_iterator_init = telling(ops.multi_device_iterator_init)
split = prepared("problem=digits").splits["train"]
for own in (hardware, replace(hardware, strategy=tf.distribute.get_strategy())):
    next(stream_for(own, TrainingBatches(split, 64, Augmentation(), {}), 0, 0))
list(EvaluationBatches(split, 64))
iter(tf.data.Dataset.range(9))
"""


@pytest.mark.slow
def test_no_iterator_has_an_autotuner_which_could_hold_up_its_dropping(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(commands.__file__).parent))
    ended = in_a_process(command=[sys.executable, "-c", AUTOTUNING]).succeeded()
    # The host's and two replicas', one device's, an evaluation's; and then a stock one.
    assert ended.out.split() == ["off"] * 5 + ["on"]


SECOND_CPU_AS_A_GPU = """
import tpuexp

@tpuexp.register("one_gpu")
class OneGpu(tpuexp.Trainer):
    is_prefetching: bool = True

    def connect(self):
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        second = tf.config.list_logical_devices()[1:]
        tf.config.list_logical_devices = lambda kind=None: print("asked for a", kind) or second
        kind = "gpu" if self.is_prefetching else "cpu"
        return tpuexp.Hardware(kind, "a stand-in", tf.distribute.get_strategy(), xla=True)
"""


@pytest.mark.slow
@pytest.mark.forks
def test_batches_that_are_prefetched_to_one_device_train_alike():
    write("plugins/one_gpu.py", SECOND_CPU_AS_A_GPU)
    run = "model=linear", "hparams.epochs=1", "hparams.augment.flip=both", "trainer=one_gpu"
    assert "asked for a GPU" in in_a_process(*run, "out=ahead").succeeded().out
    in_a_process(*run, "trainer.is_prefetching=false", "out=plain").succeeded()
    assert have_same_weights("ahead", "plain")
