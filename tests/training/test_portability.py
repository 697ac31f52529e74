"""Every built-in model as a TPU would get it: in bfloat16, through XLA, and on JAX."""

import json
import sys
from pathlib import Path

import pytest

from tpuexp.catalog.lookup import entries
from tpuexp.catalog.optimizer import StepHParams
from tpuexp.training import runtime

from commands import composed, in_a_process, model_of, prepared, result_of, tpuexp, trials_of, write
from made_tables import as_conll, mixed_rows, save_table, shop_forecast, table, tagged_sentences
from samples import class_folders, images

# Two of Keras's backbones stand for all here. The rehearsal for a TPU trains each of them.
LEFT_OUT = {"auto", "hub", "dinov2", "densenet", "mobilenet", "resnet", "xception"}
MODELS = sorted(entries("model").keys() - LEFT_OUT)
# Between them, these use every encoder and every head.
ON_A_TABLE = {
    "linear": "problem.target=[price,liked] problem.features.review.encoder=bag",
    "mlp": "problem.target=[labels,mirror] problem.features.review.encoder=rnn "
    "problem.features.review.depth=1 problem.features.size.encoder=periodic",
    "wide_deep": "problem.target=history problem.inputs=[colour,member] "
    "problem.features.member.type=category",
    "ft_transformer": "problem.inputs=[size,colour] model.depth=1",
    "tabm": "problem.target=[price,liked,labels] problem.inputs=[size,colour] model.depth=1",
    "realmlp": "problem.inputs=[size,colour] model.depth=1",
    "boosted_trees": "problem.inputs=[size,colour] model.num_iterations=5",
    "transformer": "problem.target=review problem.inputs=[history,day] model.depth=1",
}
EACH_ON_JAX = """
import json, sys
from tpuexp.cli.main import main
sys.exit(max(main(arguments) for arguments in json.loads(sys.argv[1])))
"""


def one_step_of(name):
    if name in ON_A_TABLE:
        data = (*table(save_table("t.csv", mixed_rows(40)), "liked"), *ON_A_TABLE[name].split())
    elif name == "forecaster":
        data = shop_forecast(30)
    elif name == "tagger":
        sentences = write("train.conll", as_conll(tagged_sentences(40)))
        data = (*table(sentences, "tags"), "problem.features.tokens.length=12")
    else:
        data = images(class_folders("photos", 2), 16)
    backbone = ["model.weights=none"] * hasattr(entries("model")[name], "weights")
    step = ("hparams.epochs=1", "hparams.batch_size=32", "trainer.precision=bfloat16")
    return [*map(str, data), f"model={name}", *backbone, *step]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "boosted_trees"])
def test_the_train_and_eval_steps_lower_to_xla_with_static_shapes(name):
    import tensorflow as tf

    from tpuexp.training.session import Session

    arguments = one_step_of(name)
    if name in ("convnext", "efficientnet"):  # long, and their blocks repeat
        arguments += ["hparams.unfreeze=2", "trainer.cache_gb=0"]
    experiment = composed(*arguments).experiment
    model = Session(runtime.connect(experiment.trainer)).start_stage(
        experiment, prepared(*arguments)
    )
    batch = next(iter(model.loaders.training().dataset(0)))
    steps = {
        model.engine.one_step: (
            batch,
            tf.ones(len(StepHParams._fields)),
            model.engine._optimizer_key,
            tf.constant(False),
        ),
        model.objective.score: (next(iter(model.loaders.evaluation("validation"))).tensors,),
    }
    for step, given in steps.items():
        function = tf.function(step, jit_compile=True, autograph=False)
        program = function.experimental_get_compiler_ir(*given)(stage="hlo")
        assert "bf16[32," in program and "[<=" not in program  # which marks a dynamic size


@pytest.mark.extras
@pytest.mark.parametrize("half", [0, 1])
def test_each_trains_a_step_on_jax(half, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    names = MODELS[half::2]
    # On a CPU, XLA takes minutes over a whole backbone's convolutions, the more so in bfloat16.
    light = ["hparams.unfreeze=1", "hparams.batch_size=6", "trainer.precision=float32"]
    commands = [
        [*one_step_of(name), *light * (name not in ON_A_TABLE), "trainer=jax", f"out={name}"]
        for name in names
    ]
    in_a_process(json.dumps(commands), command=[sys.executable, "-c", EACH_ON_JAX]).succeeded()
    for name in names:
        assert result_of(name)["status"] == "complete" and "JAX" in result_of(name)["device"]
        assert model_of(name).count_params() == result_of(name)["parameters"]  # under TensorFlow
    for name in ON_A_TABLE.keys() & names:
        tpuexp("predict", name, "t.csv", "-o", "p.csv").succeeded()


TRACING = """
import tpuexp

@tpuexp.register("tracing")
class Tracing(tpuexp.Model):
    def build(self, graph):
        import keras

        @keras.saving.register_keras_serializable()
        class Noting(keras.layers.Identity):
            def call(self, values, training=False):
                with open("traces.txt", "a") as traces:
                    traces.write("x" * bool(training))
                return values

        return Noting()(graph.encoded())
"""


@pytest.mark.extras
def test_jax_compiles_its_step_once_for_all_trials():
    write("plugins/tracing.py", TRACING)
    arguments = ("model=tracing", "trainer=jax", "hparams.epochs=1", "search.trials=4")
    in_a_process(*arguments, "search.pruner=none", "out=sweep", "-m").succeeded()
    values = [float(trial["value"]) for trial in trials_of("sweep")]
    assert len(values) == 4 and len(set(values)) > 1
    assert Path("traces.txt").read_text() == "x"
