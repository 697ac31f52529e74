"""A single example must not send a convolution to oneDNN's reference code, which is very slow."""

import platform
import re

import pytest

from commands import finish, in_a_process, start, tpuexp
from samples import class_folders, images, on_backbone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.forks,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is on only for x86"),
]

RECIPE = "model=cnn", "model.width=8", "model.depth=1", "hparams.epochs=1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    photos = class_folders(folder / "photos", each=4)
    tpuexp(*images(photos), *RECIPE, "hparams.batch_size=4", f"out={folder}/run").succeeded()
    return folder


@pytest.fixture(autouse=True)
def logged_on_avx2(folder, monkeypatch):
    monkeypatch.setenv("ONEDNN_VERBOSE", "1")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")


def assert_fast(log):
    kernels = set(re.findall(r",convolution,([^,]+),forward", log))
    assert kernels, "oneDNN logged no convolution"
    assert not [name for name in kernels if name.startswith("ref")]


def test_an_export_and_its_check_convolve_one_image_quickly(folder):
    ended = in_a_process("export", folder / "run", "--format", "savedmodel", "-o", "model")
    assert_fast(ended.succeeded().out)


def test_a_server_convolves_one_image_quickly(folder):
    process, warm_up = start("serve", folder / "run", "--port", "0", "--max-batch", "1"), ""
    while "Ready" not in warm_up and (line := process.stdout.readline()):
        warm_up += line
    process.terminate()
    assert_fast(warm_up + finish(process).succeeded().out)


def test_compress_times_one_image_quickly(folder):
    ended = in_a_process("compress", folder / "run", "--method", "prune", "-o", "pruned")
    assert_fast(ended.succeeded().out)


def test_a_batch_of_one_trains_quickly(folder):
    ended = in_a_process(*images(folder / "photos"), *RECIPE, "hparams.batch_size=1")
    assert_fast(ended.succeeded().out)


def test_a_frozen_backbone_takes_a_last_single_image_quickly(backbone):
    photos = class_folders("photos", each=14)  # 33 to train on, which is a batch and one more
    assert_fast(in_a_process(*on_backbone(photos, backbone)).succeeded().out)
