import re
import shutil
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from tpuexp import install_command
from tpuexp.preflight.installed import Installed
from tpuexp.preflight.tpu_types import TpuType

from commands import COMMAND, ROOT, in_a_process, tpuexp, write
from samples import images

# The digits are too few for a large batch. Only a stored run that scales its rate is not capped.
UNCAPPED = "problem.data_rules=1", "hparams.reference_batch_size=64"
PLUGIN = """
import tpuexp

@tpuexp.register("with_numpy")
class WithNumpy(tpuexp.Model):
    in_backbone: bool = False

    def build(self, graph):
        import keras
        import tensorflow as tf

        @keras.saving.register_keras_serializable()
        class OnHost(keras.layers.Identity):
            def call(self, x):
                return tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape)

        layer = OnHost(name="on_host_1")
        if not self.in_backbone:
            return layer(graph.encoded())
        pixels = keras.Input((8, 8, 1))
        network = keras.Model(pixels, keras.layers.Conv2D(4, 3)(layer(pixels)))
        return graph.backbone(network, graph.inputs["image"], pretrained=True)
"""


@pytest.fixture
def no_compiler(monkeypatch):
    """Or libtpu would load outside a network namespace."""
    monkeypatch.setattr(Installed, "has_jax_for_tpu", lambda self: False)


@pytest.fixture
def compiler():
    if not Installed().has_jax_for_tpu():
        pytest.skip("needs the tpu-compiler extra")


@pytest.fixture
def offline_check():
    """With no network if libtpu is installed, which might otherwise reach for one."""
    if not find_spec("libtpu"):
        return lambda *arguments: in_a_process("check", *arguments)
    ways = (["unshare", flags] for flags in ("-n", "-rn"))
    allowed = (w for w in ways if not subprocess.run([*w, "true"], capture_output=True).returncode)
    command = [*next(allowed, []), *COMMAND]
    return lambda *arguments: in_a_process("check", *arguments, command=command)


@pytest.mark.parametrize(
    ("name", "chips", "replicas", "is_pod"),
    [
        ("v2-8", 4, 8, False),
        ("TPU v3-32", 16, 32, True),
        ("v4-8", 4, 4, False),
        ("v5litepod-8", 8, 8, False),
        ("v5p-16", 8, 8, True),
        ("v6e-1", 1, 1, False),
        ("tpu7x-8", 4, 8, False),
    ],
)
def test_types_are_known_by_their_usual_names(name, chips, replicas, is_pod):
    tpu = TpuType.named(name)
    assert (tpu.chips, tpu.replicas, tpu.is_pod) == (chips, replicas, is_pod)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--tpu v5e-7", "Did you mean v5e-8?"),
        ("--tpu v6-8", "Did you mean v6e-8?"),
        ("--tpu v5e-8 hparams.batch_size=30", "among 8 replicas.\nTry 32."),
        ("--tpu v5e-8 trainer=gpu", "uses no TPU"),
        ("--tpu v5e-8 trainer.devices=4", "a v5e-8 has 8"),
        ("--tpu v5e-8 trainer.precision=float16", "no float16"),
        ("--tpu 7x-8 trainer=tpu", "Use trainer=jax"),
        ("--tpu v5e-16 trainer=jax hparams.batch_size=24", "among 16 replicas"),
        ("--tpu v5e-8 -m search.workers=2", "one process can open a TPU"),
    ],
)
def test_what_the_config_rules_out_is_refused(arguments, words):
    tpuexp("check", "model=linear", *arguments.split()).refused(words)


@pytest.mark.slow
@pytest.mark.forks
def test_a_model_that_lowers_passes_and_what_is_skipped_is_said(no_compiler):
    out = tpuexp("check", "model=linear", "trainer=tpu", "--tpu", "v5e-8").succeeded().out
    assert "64, 8 on each replica" in out and "650 parameters" in out
    assert install_command("tpu-compiler") in out
    has_xla = not any(metadata.distributions(name="tensorflow-tpu"))
    assert "TPUStrategy of 8 cores, with no chip: train step, eval step" in out
    assert ("Each step lowers to XLA" if has_xla else "Every op has a TPU kernel") in out
    assert "trials fit on each chip, and a sweep trains up to 256 together" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        (
            "run(step, (batch, rows[index]))",
            "run(self._step, (batch, rows[index], optimizer))",
            "TypeError: Tensor is unhashable",
        ),
        ("jit_compile=xla or None", "jit_compile=xla", "has jit_compile=False"),
    ],
)
def test_a_fault_in_tpuexps_own_path_to_the_tpu_fails_the_check(
    right, wrong, words, no_compiler, monkeypatch
):
    for source, copy in (("tpuexp", ""), ("conf", "conf"), ("registry", "registry")):
        shutil.copytree(ROOT / source, Path("faulty/tpuexp", copy))
    changed = Path("faulty/tpuexp/training/engines/tf_engine.py")
    assert right in changed.read_text()
    changed.write_text(changed.read_text().replace(right, wrong))
    monkeypatch.setenv("PYTHONPATH", str(Path("faulty").absolute()))  # the rehearsal's process
    tpuexp("check", "model=linear", "--tpu", "v5e-8").refused(words)


@pytest.mark.slow
@pytest.mark.forks
def test_every_stage_is_rehearsed_and_leaves_no_zeros_in_the_cache(
    no_compiler, photos, backbone, own_cache
):
    model = "model=resnet", f"model.weights={backbone}", "hparams.unfreeze=2"
    out = tpuexp("check", *images(photos), *model, "--tpu", "v5e-32").succeeded().out
    assert "Stage probe. Batch: 32, 1 on each replica" in out
    assert "frozen backbone, train step, eval step" in out
    assert list(own_cache.glob("shards-*/*")) and not list(own_cache.glob("frozen-*/*"))


@pytest.mark.slow
@pytest.mark.forks
@pytest.mark.parametrize(
    ("overrides", "step"),
    [([], "train step"), (["model.in_backbone=true", "hparams=linear_probe"], "frozen backbone")],
)
def test_the_layer_that_does_not_compile_is_named(overrides, step, offline_check):
    write("plugins/numpy_model.py", PLUGIN)
    ended = offline_check("model=with_numpy", *overrides, "--tpu", "v5e-8")
    ended.refused(f"The {step} does not compile", "Layer on_host_1 (OnHost)", "PyFunc")
    assert "Backbone on" not in ended.out


@pytest.mark.extras
@pytest.mark.forks
def test_without_the_tpu_compiler_each_stage_is_lowered_on_jax(no_compiler, photos, backbone):
    pytest.importorskip("jax")
    model = "model=resnet", f"model.weights={backbone}", "hparams.unfreeze=2"
    out = tpuexp("check", *images(photos), *model, "trainer=jax", "--tpu", "v5e-8").succeeded().out
    for stage in ("probe", "last"):
        assert f"Stage {stage}. JAX lowers to XLA, with static shapes: train step" in out


@pytest.mark.extras
def test_the_tpu_compiler_accepts_a_small_model(compiler, offline_check):
    ended = offline_check(
        "model=linear", "trainer=jax", "hparams.batch_size=4096", *UNCAPPED, "--tpu", "v5e-8"
    )
    assert re.search(r"Memory, an estimate: 0\.\d+ of 15.75 GiB", ended.succeeded().out)
    # Of the forward pass and the kernel's gradient. Dropout's random bits add a few times as much.
    products = 2 * 2 * 4096 * 64 * 10 / 1e9
    assert products < float(re.search(r"([\d.]+) GFLOPs", ended.out)[1]) < 7 * products


@pytest.mark.extras
def test_on_jax_too_the_layer_that_does_not_compile_is_named(compiler, offline_check):
    write("plugins/numpy_model.py", PLUGIN)
    offline_check("model=with_numpy", "--tpu", "7x-8").refused("on JAX", "Layer on_host_1 (OnHost)")


@pytest.mark.extras
def test_a_batch_that_is_too_large_is_refused_with_one_that_fits(compiler, offline_check):
    size = 2**27
    ended = offline_check(
        "model=linear", "trainer=jax", f"hparams.batch_size={size}", *UNCAPPED, "--tpu=v5e-1"
    )
    ended.refused("does not fit a v5e-1", "estimate")
    batch, gib = re.search(r"batch_size=(\d+) fits, with about ([\d.]+)", ended.err).groups()
    assert int(batch) < size
    assert 15.75 / 4 < float(gib) <= 15.75
