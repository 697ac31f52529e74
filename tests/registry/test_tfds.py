import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tpuexp import install_command

from commands import ROOT, in_a_process, prepared, result_of, rows_of, tpuexp
from samples import free_port

SHADES = ("problem=tfds", "problem.dataset=shades")


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    if not find_spec("tensorflow_datasets"):
        pytest.skip("needs the tfds extra")
    folder = tmp_path_factory.mktemp("builders")
    (folder / "sitecustomize").mkdir()  # TFDS finds a builder's folder only in a package
    shutil.copy(ROOT / "tests/support/tfds_datasets.py", folder / "sitecustomize/__init__.py")
    return folder


@pytest.fixture(scope="module")
def built(builders, tmp_path_factory):
    """Downloaded from a server that is also the proxy for every other address, and notes all."""
    asked = []

    class Source(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/count.txt" else 404)
            self.end_headers()
            self.wfile.write(b"60")

        do_CONNECT = do_HEAD = do_GET

    folder = tmp_path_factory.mktemp("tfds")
    script = "import sys; from tpuexp.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Source) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            patch.setenv(name, address)
        patch.setenv("SHADES_URL", f"{address}/count.txt")
        patch.setenv("PYTHONPATH", str(builders))
        command = [sys.executable, "-P", "-c", script]
        ended = in_a_process("prepare", *SHADES, f"problem.data_dir={folder}", command=command)
        server.shutdown()
    assert "Examples:" in ended.out, ended.err
    return SimpleNamespace(keys=(*SHADES, f"problem.data_dir={folder}"), asked=asked, out=ended.out)


@pytest.mark.extras
def test_only_the_source_is_asked_and_tensorflow_stays_out_of_our_process(built):
    assert built.asked == ["/count.txt"]
    assert "tensorflow" not in built.out.split()


@pytest.mark.extras
def test_it_learns_the_supervised_keys_and_predicts_class_names(built):
    recipe = ("model=linear", "hparams.epochs=30", "hparams.learning_rate=0.05")
    tpuexp(*built.keys, *recipe, "problem.id=name", "out=run").succeeded()
    assert result_of("run")["examples"] == {"train": 48, "validation": 12, "test": 6}
    assert "test" not in result_of("run")["metrics"]  # its labels are withheld
    tpuexp("predict", "run", "-o", "p.csv").succeeded()
    expected = {f"shade {row}": ["dark", "grey", "light"][row % 3] for row in range(6)}
    assert {row["name"]: row["label"] for row in rows_of("p.csv")} == expected


@pytest.mark.extras
def test_other_features_and_splits_can_be_chosen(built):
    inputs = "problem.inputs=[image,name,facts,pair,history,sound]"
    data = prepared(*built.keys, inputs, "problem.target=marks", "problem.validation_split=extra")
    assert data.examples == {"train": 60, "validation": 9, "test": 6}
    features = data.features.all
    assert {key: feature.name for key, feature in features.items()} == {
        "image": "image",
        "name": "text",
        "facts/level": "number",
        "facts/is_even": "binary",
        "pair": "vector",
        "history": "timeseries",
        "sound": "audio",
        "marks": "set",
    }
    assert features["image"].shape == (6, 6, 1)
    assert features["sound"].seconds == pytest.approx(0.2, abs=0.02)
    assert features["marks"].vocabulary == ["dash", "dot"]


@pytest.mark.extras
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("problem.dataset=shade", "Did you mean shades?"),
        ("problem.target=lable", "Did you mean label?"),
        ("problem.inputs=box", "No feature type takes the box"),
        ("problem.train_split=training", "Did you mean train?"),
        ("problem.test_split=train", "in use as another split"),
    ],
)
def test_mistakes_are_named(built, mistake, words):
    tpuexp("prepare", *built.keys, mistake).refused(words)


@pytest.mark.extras
def test_a_source_that_cannot_be_reached_is_given_up_soon(builders, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(builders))
    monkeypatch.setenv("SHADES_URL", f"http://127.0.0.1:{free_port()}/count.txt")
    started = time.monotonic()
    tpuexp("prepare", *SHADES, "problem.data_dir=empty").refused("Cannot download", "count.txt")
    assert time.monotonic() - started < 100  # TFDS's own retries take 200 s


def test_a_missing_extra_and_a_foreign_name_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    tpuexp("problem=tfds", "problem.dataset=mnist").refused(install_command("tfds"))
    tpuexp("problem=tfds", "problem.dataset=someone:data").refused("takes NAME")
    tpuexp(*SHADES, "problem.data_dir=memory://data").refused("on this machine")
