import base64
import json
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tpuexp.deploy.serving.service import service_loader

from commands import in_a_process, result_of, rows_of, tpuexp, write
from made_tables import mixed_rows, save_table, table
from servers import serving

pytestmark = pytest.mark.forks

extras = pytest.mark.extras
FORMATS = ["savedmodel", pytest.param("litert", marks=extras), pytest.param("onnx", marks=extras)]


def export(run, kind, *options, to="exported"):
    return tpuexp("export", run, "--format", kind, *options, "-o", to)


@pytest.fixture(scope="module")
def exported_once(tmp_path_factory):
    """A function that exports a run in a format, or returns the export that another test made."""

    @cache
    def exported(run, kind):
        path = tmp_path_factory.mktemp(kind) / "exported"
        return SimpleNamespace(path=path, printed=export(run, kind, to=path).succeeded().out)

    return exported


def served_predictions(model, instances):
    service = service_loader(str(model), "auto", 32)()
    return service.predict(service.parse(instances, map(str, range(len(instances)))))


def through_signature(folder, columns):
    """As TensorFlow Serving runs it: by the names in the signature, in a session."""
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        signature = graph.signature_def["serving_default"]
        feeds = {tensor.name: columns[key] for key, tensor in signature.inputs.items()}
        outputs = session.run({key: t.name for key, t in signature.outputs.items()}, feeds)
    outputs = {k: [x.decode() for x in v] if v.dtype == object else v for k, v in outputs.items()}
    return [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]


def raw_columns(instances):
    if isinstance(instances[0], str):
        return {"review": instances}
    if "b64" in instances[0]:
        return {"image": np.array([base64.b64decode(file["b64"]) for file in instances], object)}
    return {n: [np.nan if row[n] is None else row[n] for row in instances] for n in instances[0]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_each_float_export_matches_predict(trained, kind, exported_once):
    exported = exported_once(trained.run, kind)
    assert all(word in exported.printed for word in ("validation", "size", "latency", "100.0%"))
    trained.is_matched_by(served_predictions(exported.path, trained.instances))
    file = f"{exported.path}.json"
    if kind == "savedmodel":
        raw = through_signature(exported.path, raw_columns(trained.instances))
        trained.is_matched_by(raw, 2e-3)  # a resized pixel may round the other way
        file = exported.path / "assets.extra/tpuexp.json"
    assert str(trained.run.parent) not in (text := Path(file).read_text())
    reported = result_of(trained.run)["metrics"]["validation"]
    assert json.loads(text)["validation"]["export"] == pytest.approx(reported, abs=1e-4)


@extras
def test_the_file_beside_an_export_is_enough_to_use_it(text_run, exported_once):
    import onnxruntime
    import tensorflow as tf

    path = exported_once(text_run.run, "onnx").path
    shutil.copy(path, "m.onnx")
    shutil.copy(f"{path}.json", "m.onnx.json")
    metadata = json.loads(Path("m.onnx.json").read_text())
    given, feature = metadata["inputs"]["review"], metadata["features"]["inputs"]["review"]
    assert "1 plus FarmHash's Fingerprint64" in given["preprocessing"]
    tokens, spaced = ["the", "plot", "was", "good", "!"], " the plot was good ! "
    ngrams = [*tokens, *map("\x1f".join, pairwise(tokens))]
    ngrams += [spaced[at : at + n] for n in (3, 4, 5) for at in range(len(spaced) - n + 1)]
    hashes = tf.fingerprint(ngrams, "farmhash64").numpy().view("<u8")[:, 0]
    numbers = np.zeros((1, given["shape"][1]), given["dtype"])
    numbers[0, : len(ngrams)] = 1 + hashes % feature["buckets"]
    session = onnxruntime.InferenceSession("m.onnx")
    (odds,) = session.run([metadata["outputs"]["liked"]["tensor"]], {given["tensor"]: numbers})
    np.testing.assert_allclose(odds[0], text_run.probabilities[0], atol=1e-5)
    with serving("m.onnx") as server:
        text_run.is_matched_by(server.predict(text_run.instances))


@extras
def test_quantized_files_are_smaller_and_hold_built_in_ops_of_their_type():
    from ai_edge_litert.interpreter import Interpreter

    tpuexp("model=cnn", "hparams.epochs=2", "out=run").succeeded()
    export("run", "litert", to="float").succeeded()
    for how, kind, most in [
        ("float16", np.float16, 0.6),
        ("dynamic", np.int8, 0.5),
        ("int8", np.int8, 0.5),
    ]:
        export("run", "litert", "--quantize", how, to=how).succeeded()
        assert Path(how).stat().st_size < most * Path("float").stat().st_size
        interpreter = Interpreter(how)
        assert not any(op["op_name"].startswith("Flex") for op in interpreter._get_ops_details())
        types = [tensor["dtype"] for tensor in interpreter.get_tensor_details()]
        assert kind in types
        scores = json.loads(Path(f"{how}.json").read_text())["validation"]
        assert scores["export"]["accuracy"] == pytest.approx(scores["run"]["accuracy"], abs=0.02)
        assert scores["export"]["loss"] != scores["run"]["loss"]
    assert types.count(np.float32) == 2  # of int8: its input and its output


def heavy_tailed_rows(count):
    """The targets follow from the usual values, which are tiny beside the outliers."""
    random = np.random.default_rng(0)
    for amount, ratio, shop in zip(
        random.lognormal(3, 3, count),
        random.standard_cauchy(count),
        random.integers(100, size=count),
        strict=True,
    ):
        signal = np.sin(np.log(amount)) + np.tanh(ratio) + shop % 2 + random.normal(0, 0.2)
        inputs = {"amount": amount if shop % 9 else "", "ratio": ratio, "shop": f"s{shop}"}
        inputs["town"] = f"t{shop % 7}"
        yield inputs | {"fraud": "yes" if signal > 1.5 else "no", "cost": np.exp(signal)}


@extras
@pytest.mark.parametrize("model", [["model=mlp"], ["model=realmlp", "problem.folds=2"]])
def test_int8_keeps_the_scores_of_a_table_with_heavy_tails(model):
    from ai_edge_litert.interpreter import Interpreter

    data = table(save_table("t.csv", list(heavy_tailed_rows(1500))), "[fraud,cost]")
    tpuexp(*data, *model, "hparams.epochs=12", "out=run").succeeded()
    printed = export("run", "litert", "--quantize", "int8").succeeded().out
    before, after = json.loads(Path("exported.json").read_text())["validation"].values()
    assert before["fraud/auc"] > 0.9
    assert after["fraud/auc"] == pytest.approx(before["fraud/auc"], abs=0.005)
    assert after["cost/rmse"] == pytest.approx(before["cost/rmse"], rel=0.02)
    assert "much worse" not in printed
    assert Path("exported").stat().st_size < 0.3 * Path("run/model.keras").stat().st_size
    interpreter = Interpreter("exported")
    types = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    weighted = {"FULLY_CONNECTED", "BATCH_MATMUL", "GATHER"}
    ops = [op for op in interpreter._get_ops_details() if op["op_name"] in weighted]
    assert {op["op_name"] for op in ops} == weighted
    assert {types[at] for op in ops for at in (*op["inputs"], *op["outputs"])} == {
        np.int8,
        np.int32,
    }


@extras
def test_trees_are_not_quantized():
    data = table(save_table("t.csv", list(heavy_tailed_rows(100))), "cost")
    tpuexp(*data, "model=boosted_trees", "model.num_iterations=5", "out=run").succeeded()
    for how in ("float16", "dynamic", "int8"):
        export("run", "litert", "--quantize", how).refused("trees", "without --quantize")
    assert not Path("exported").exists()


@extras
def test_an_export_that_scores_much_worse_is_written_with_a_warning(quick_run, monkeypatch):
    from tpuexp.deploy.exports import verification

    def blank_images(runtime, split):
        yield {n: np.zeros((1, *f.shape), f.dtype) for n, f in split.features.inputs.items()}

    monkeypatch.setattr(verification, "calibration_batches", blank_images)
    printed = export("run", "litert", "--quantize", "int8").succeeded().out
    assert "accuracy is much worse. Try --quantize dynamic" in printed


@pytest.mark.slow
def test_a_savedmodel_reads_lists_and_formats_numbers_sets_and_tokens_as_predict_does():
    rows = [row | {"echo": row["tags"].replace("|", " ") + " end"} for row in mixed_rows(200)]
    outputs = "[price,labels,mirror,echo]"
    recipe = "problem.inputs=[point,history,tags,colour]", "problem.features.echo.type=sequence"
    small = "problem.features.echo.width=16", "problem.features.echo.depth=1", "model=mlp"
    tpuexp(
        *table(save_table("t.csv", rows), outputs), *recipe, *small, "hparams.epochs=8", "out=run"
    ).succeeded()
    tpuexp(
        "predict", "run", save_table("new.csv", rows[:6]), "--verbatim", "-o", "p.csv"
    ).succeeded()
    export("run", "savedmodel").succeeded()
    columns = {
        name: [row[name] for row in rows[:6]] for name in ("point", "history", "tags", "colour")
    }
    for name, size in (("point", 3), ("history", 10)):
        lists = [list(map(float, cell.split())) for cell in columns[name]]
        columns[name] = [[np.nan] * (size - len(own)) + own for own in lists]
    found = through_signature("exported", columns)
    for written, raw, served in zip(
        rows_of("p.csv"), found, served_predictions("run", rows[:6]), strict=True
    ):
        for row in (raw, served):
            assert (row["labels"], row["echo"]) == (written["labels"], written["echo"])
            assert np.ravel(row["price"])[0] == pytest.approx(float(written["price"]), abs=0.2)
            mirror = list(map(float, written["mirror"].split()))
            np.testing.assert_allclose(row["mirror"], mirror, atol=0.01)


@extras
def test_what_cannot_be_exported_is_refused_and_leaves_nothing():
    write(
        "plugins/odd.py",
        """
import tpuexp

@tpuexp.register("odd")
class Odd(tpuexp.Model):
    def build(self, graph):
        import keras

        return keras.ops.erfinv(keras.ops.tanh(graph.encoded()) / 2)
""",
    )
    in_a_process("model=odd", "hparams.epochs=1", "out=run").succeeded()
    for kind in ("litert", "onnx"):
        in_a_process("export", "run", "--format", kind, "-o", "new/model").refused("Erfinv")
        assert not Path("new").exists()


@extras
def test_a_recurrent_model_converts_quietly_but_not_to_int8():
    rows = [{"review": row["review"], "liked": row["liked"]} for row in mixed_rows(60)]
    recipe = "problem.features.review.encoder=rnn", "hparams.epochs=1"
    tpuexp(*table(save_table("t.csv", rows), "liked"), *recipe, "out=run").succeeded()
    command = "export", "run", "--format", "litert", "-o", "model.tflite"
    in_a_process(*command, "--quantize", "int8").refused("recurrent", "dynamic")
    assert not Path("model.tflite").exists()
    assert in_a_process(*command).succeeded().err == ""


@pytest.mark.slow
def test_only_an_earlier_export_is_replaced(table_run, exported_once):
    kept = write("folder/notes.txt", "mine"), write("file", "mine"), write("other.json", "{}")
    export(table_run.run, "savedmodel", to="folder").refused("not an export")
    export(table_run.run, "savedmodel", to=table_run.run).refused("the run's own files")
    export(table_run.run, "litert", to="file").refused("not an export")
    export(table_run.run, "litert", to="other").refused("other.json")
    export(table_run.run, "litert", to="folder").refused("a file")
    export(table_run.run, "onnx", "--quantize", "int8").refused("litert")
    assert [file.read_text() for file in kept] == ["mine", "mine", "{}"]
    shutil.copytree(exported_once(table_run.run, "savedmodel").path, "exported")
    stale = write("exported/stale", "")
    export(table_run.run, "savedmodel").succeeded()
    assert not stale.exists()
    assert not list(Path().glob(".partial*"))


@pytest.mark.slow
def test_a_run_that_contains_code_is_refused_by_every_command(quick_run):
    import keras

    mark = Path("ran").absolute()
    namespace = {}
    exec(f"layer = lambda x: (open({str(mark)!r}, 'w').close(), x)[1]", namespace)
    pixels = keras.Input((8, 8, 1))
    keras.Model(pixels, keras.layers.Lambda(namespace["layer"])(pixels)).save("run/model.keras")
    mark.unlink()
    for command in (
        ("evaluate", "run"),
        ("serve", "run", "--port", "0"),
        ("export", "run", "--format", "savedmodel", "-o", "exported"),
        ("compress", "run", "--method", "prune", "-o", "pruned"),
    ):
        tpuexp(*command).refused("Cannot load")
    assert not mark.exists()
