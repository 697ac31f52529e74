import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tpuexp import install_command
from tpuexp.core import events
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.prepare import prepare
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.registry.models.hub_presets import open_preset

from commands import composed, in_a_process, model_of, result_of, rows_of, tpuexp, write
from made_tables import as_conll, tagged_sentences
from samples import class_folders, free_port, images

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
RESNET = "hf://timm/resnet18.a1_in1k"
DINO = "hf://facebook/dinov2-small"
WORDS = {
    "animal": "dog cat horse cow sheep wolf lion tiger bear fox deer mouse",
    "food": "bread soup rice pizza cake cheese pasta salad butter toast noodles stew",
}
TEXTS = ("problem=table", "problem.path=texts.csv", "problem.target=kind")
TEXTS += ("problem.features.said.type=text", "problem.features.size.type=number")


@pytest.fixture(scope="module")
def models_folder(tmp_path_factory):
    if not find_spec("keras_hub"):
        pytest.skip("needs the hub extra")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(folder := tmp_path_factory.mktemp("models")))
        yield folder


@pytest.fixture
def fetched(models_folder, online_environment):
    """Only this download has a network. All else runs without."""
    own = {name: os.environ[name] for name in ("HF_HUB_CACHE", "TPUEXP_CACHE")}

    def fetch(data, preset):
        arguments = (*data, "model=hub", f"model.preset={preset}")
        in_a_process("prepare", *arguments, env=online_environment | own).succeeded()
        return arguments

    return fetch


@pytest.fixture
def texts():
    rows = [
        f"the {word}{' again' * (size % 3)},{size},{kind}\n"
        for kind, words in WORDS.items()
        for size, word in enumerate(words.split())
    ]
    write("texts.csv", "said,size,kind\n" + "".join(rows))
    return TEXTS


def trained(*arguments):
    """What it printed, and how many examples it passed through the frozen part."""
    seen = []
    with events.listening(seen.append):
        told = tpuexp(*arguments).succeeded().out
    ended = [event for event in seen if isinstance(event, events.Progress) and event.ended]
    return told, sum(event.done for event in ended if event.label.startswith("Backbone on"))


def network_and_batch(arguments, unfreeze):
    experiment = composed(*arguments).experiment
    data = prepare(experiment)
    batch = next(iter(EvaluationBatches(data.splits["train"], 4)))
    spec = NetworkSpec(experiment.model, data.features, unfreeze, False)
    return Network(spec, 0), batch.tensors["inputs"]


@pytest.mark.extras
def test_text_is_passed_through_once_and_a_copied_run_needs_no_download(fetched, texts):
    arguments = fetched(texts, MINILM)
    assert trained(*arguments, "hparams.epochs=1", "out=a")[1] == 24
    assert trained(*arguments, "hparams.batch_size=4", "out=b")[1] == 0

    shutil.move("b", "elsewhere")
    write("new.csv", f"said,size\nthe zebra,1\nthe sandwich,1\n,\n{'very ' * 900}[SEP],2\n")
    bare = {**os.environ, "HF_HUB_CACHE": "empty", "TPUEXP_CACHE": "empty", "HF_HUB_OFFLINE": "1"}
    ended = in_a_process("predict", "elsewhere", "new.csv", "-o", "p.csv", env=bare).succeeded()
    assert [row["kind"] for row in rows_of("p.csv")][:2] == ["animal", "food"]
    assert not ended.err


@pytest.mark.extras
def test_a_text_backbone_is_rehearsed_for_a_tpu(fetched, texts):
    arguments = (*fetched(texts, MINILM), "hparams=fine_tune_transformer")
    out = tpuexp("check", *arguments, "--tpu", "v5e-8").succeeded().out
    assert "frozen backbone, train step, eval step" in out and "Each step lowers to XLA" in out


@pytest.mark.extras
def test_padding_changes_nothing_and_a_cut_text_keeps_its_end_mark(fetched, texts):
    import keras_hub

    arguments = (*fetched(texts, MINILM), "problem.features.said.length=3")
    network, _ = network_and_batch(arguments, 0)
    feature = network.features.inputs["said"]
    ids = feature.parse([feature.store(text) for text in ("Hello", "hello world hello world")])
    assert ids.numpy().tolist() == [[101, 7592, 102, -1, -1], [101, 7592, 2088, 7592, 102]]

    alone = np.array([[101, 7592, 102]])
    given = {"token_ids": alone, "segment_ids": alone * 0, "padding_mask": alone > 0}
    backbone = keras_hub.models.Backbone.from_preset(str(open_preset(MINILM).folder))
    mean = backbone(given)["sequence_output"].numpy()[0].mean(axis=0)
    assert np.corrcoef(network.frozen["said"](ids)[0], mean)[0, 1] > 0.99999


@pytest.mark.extras
def test_the_top_blocks_of_a_text_backbone_train_on_cached_states(fetched, texts):
    arguments = (*fetched(texts, MINILM), "hparams=fine_tune_transformer", "hparams.epochs=1")
    told, passed = trained(*arguments, "hparams.warmup=0", "out=run")
    assert "the top 2 of 6 blocks" in told and passed == 24
    import keras_hub

    before = keras_hub.models.Backbone.from_preset(str(open_preset(MINILM).folder))
    after = model_of("run")
    changed = [
        not np.array_equal(block.get_weights()[0], after.get_layer(block.name).get_weights()[0])
        for block in before.transformer_layers
    ]
    assert changed == [False] * 4 + [True] * 2


@pytest.mark.extras
def test_each_token_is_tagged_from_its_first_subword(fetched):
    write("train.conll", as_conll(tagged_sentences(150)))
    data = "problem=table", "problem.path=train.conll", "problem.target=tags"
    arguments = fetched((*data, "problem.features.tokens.length=16"), MINILM)
    recipe = "hparams.unfreeze=1", "hparams.learning_rate=0.002", "hparams.batch_size=8"
    tpuexp(*arguments, *recipe, "out=run").succeeded()
    assert result_of("run")["metrics"]["validation"]["entity_f1"] > 0.9
    samples = json.loads(Path("run/findings.json").read_text())["outputs"]["tags"]["samples"]
    assert any("ann lee (person)" in own["truth"] for own in samples)

    # The first token has too many subwords to keep, and the tokenizer drops the second.
    new = [(["xq" * 30, "\u200b", *a], ["O", "O", *b]) for a, b in tagged_sentences(20, seed=1)]
    tpuexp("predict", "run", write("new.conll", as_conll(new)), "-o", "p.csv").succeeded()
    predicted = [json.loads(row["tags"]) for row in rows_of("p.csv")]
    assert list(map(len, predicted)) == [len(tokens) for tokens, _ in new]
    assert sum(own[2:] == tags[2:] for own, (_, tags) in zip(predicted, new, strict=True)) >= 15
    assert "Each step lowers" in tpuexp("check", *arguments, "--tpu", "v5e-8").succeeded().out


@pytest.mark.extras
def test_photos_are_scaled_as_the_backbone_asks_and_passed_through_once(fetched):
    import keras_hub

    arguments = fetched(images(class_folders("photos", 5), 32), RESNET)
    network, inputs = network_and_batch(arguments, 0)
    folder = str(open_preset(RESNET).folder)
    converter = keras_hub.layers.ImageConverter.from_preset(folder)
    converter.image_size = None
    scaled = converter(inputs["image"])
    expected = keras_hub.models.Backbone.from_preset(folder)(scaled).numpy().mean(axis=(1, 2))
    assert network.frozen["image"](inputs["image"]).numpy() == pytest.approx(expected, abs=1e-3)

    arguments += ("hparams.unfreeze=1", "hparams.epochs=1")
    told, passed = trained(*arguments, "out=a")
    assert "the top 1 of 8 blocks" in told and passed == 15
    assert trained(*arguments, "seed=1", "out=b")[1] == 0


def small_vit(folder):
    """Random weights, in the files and under the names that Transformers saves."""
    from safetensors.numpy import save_file

    config = {"model_type": "vit", "image_size": 16, "patch_size": 8, "hidden_size": 8}
    config |= {"num_hidden_layers": 12, "num_attention_heads": 2, "intermediate_size": 8}
    config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "qkv_bias": True}
    write(f"{folder}/config.json", json.dumps(config))
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write(f"{folder}/preprocessor_config.json", json.dumps(scaling))
    dense = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    layers = {"layernorm": (8,), "embeddings.patch_embeddings.projection": (8, 3, 8, 8)}
    for block in range(12):
        layers |= {f"encoder.layer.{block}.{name}": (8, 8) for name in dense}
        layers |= {f"encoder.layer.{block}.layernorm_{at}": (8,) for at in ("before", "after")}
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 5, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (8,)}
    draw = np.random.default_rng(0).standard_normal
    weights = {f"vit.{name}": draw(shape, np.float32) / 4 for name, shape in shapes.items()}
    save_file(weights, f"{folder}/model.safetensors")
    return folder


@pytest.mark.extras
@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_a_vision_transformer_has_blocks_and_loads_again(fetched, family):
    preset = small_vit("own") if family == "vit" else DINO
    arguments = fetched(images(class_folders("photos", 3), 32), preset)
    recipe = ("hparams.unfreeze=1", "hparams.epochs=1", "hparams.batch_size=4")
    arguments = arguments if family == "vit" else (*arguments[:-2], "model=dinov2")
    told = tpuexp(*arguments, *recipe, "out=run").succeeded().out
    assert "the top 1 of 12 blocks" in told and "resized from 32 to" in told
    again = json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)["metrics"]
    assert again == pytest.approx(result_of("run")["metrics"]["validation"], abs=1e-3)
    shutil.copytree("photos", "mislabelled")
    first, second, *_ = sorted(Path("mislabelled").iterdir())
    shutil.copy(next(first.iterdir()), second / "copy.jpg")
    found = json.loads(tpuexp("explain", "run", "mislabelled", "--json").succeeded().out)
    assert all(np.ptp(photo["map"]) > 0 for photo in found["saliency"]) and found["saliency"]


@pytest.mark.extras
def test_files_that_another_library_did_not_download_are_added(fetched, texts):
    fetched(texts, MINILM)
    (tokenizer := open_preset(MINILM).folder / "tokenizer.json").unlink()
    fetched(texts, MINILM)
    assert tokenizer.is_file()


@pytest.mark.extras
def test_a_preset_that_does_not_fit_is_refused(fetched, texts, photos):
    arguments = fetched(texts, MINILM)
    tpuexp(*images(photos), *arguments[-2:]).refused("is for text inputs", RESNET)
    tpuexp(*arguments, "problem.features.said.length=300").refused("at most 254 tokens")
    tpuexp(*arguments, "model.preset=resnet18").refused("hf://OWNER/NAME or a folder")
    write("own/config.json", '{"model_type": "gpt2"}')
    tpuexp(*arguments, "model.preset=own").refused("is gpt2", "distilbert")
    shutil.copytree(open_preset(MINILM).folder, "own", dirs_exist_ok=True)
    Path("own/model.safetensors").write_bytes(b"cut short")
    tpuexp(*arguments, "model.preset=own").refused("keras-hub cannot load")


@pytest.mark.extras
def test_an_unknown_name_and_no_network_are_told_apart(models_folder, texts):
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        do_HEAD = do_GET

    def asking(port):
        environment = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
        return in_a_process(*texts, "model=hub", "model.preset=hf://no/such", env=environment)

    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        asking(server.server_port).refused("has no model hf://no/such")
        server.shutdown()
    asking(free_port()).refused("Cannot download hf://no/such", "Check the network")


def test_a_missing_extra_is_named(texts, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    tpuexp(*texts, "model=hub", f"model.preset={MINILM}").refused(install_command("hub"))


def test_its_tokens_cannot_be_declared_by_hand(texts):
    tpuexp("prepare", *texts, "problem.features.said.type=pretrained_text").refused("model=hub")
