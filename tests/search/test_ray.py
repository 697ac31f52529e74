import json
import os
import re
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from commands import finish, in_a_process, result_of, states_of, wait_until
from databases import files_with, new_database
from ray_nodes import isolated_nodes

pytestmark = pytest.mark.extras
SWEEP = ("model=gated", "hparams.epochs=2", "search.pruner=none", "search.workers=2", "-m")


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    with isolated_nodes() as nodes:
        nodes.add("head")
        nodes.add("second")
        yield nodes


def nodes_in(folder):
    return {path.name.partition("-")[0] for path in Path(folder).glob("*")}


def shards_in(cache):
    (manifest,) = Path(cache).glob("shards-*/*/manifest.json")
    files = {path.name: path.read_bytes() for path in manifest.parent.iterdir() if path != manifest}
    content = json.loads(manifest.read_text())["content"]
    del content["samples"]  # only inputs that are read in the command's own process are sampled
    return files, content


def test_preparing_is_spread_and_gives_the_same_shards(cluster, plugins, photos, own_cache):
    ended = finish(cluster.tpuexp("prepare", "problem=noted")).succeeded()
    assert "2 nodes" in ended.out and nodes_in("readers") == {"head", "second"}
    local = os.environ | {"TPUEXP_CACHE": "local"}
    in_a_process("prepare", "problem=noted", env=local).succeeded()
    assert shards_in(own_cache) == shards_in("local")


def test_ctrl_c_cancels_jobs_that_wait_for_a_node(cluster, plugins):
    storage = f"search.storage={new_database(by_socket=True)}"
    sweep = cluster.tpuexp(*SWEEP, storage, "out=sweep", "+hydra.launcher.ray.remote.num_gpus=1")
    assert any("No node has 1 CPU, 1 GPU" in line for line in sweep.stdout)
    assert any("Submitted 2 jobs" in line for line in sweep.stdout)
    os.killpg(sweep.pid, signal.SIGINT)
    ended = finish(sweep)
    assert ended.code == 130 and "Traceback" not in ended.err
    assert result_of("sweep")["status"] == "interrupted"


def test_a_node_is_lost_and_every_trial_ends_once(cluster, plugins):
    """The last test, since it leaves one node."""
    url = new_database(by_socket=True)
    Path("closed").touch()
    sweep = cluster.tpuexp(*SWEEP, "search.trials=4", f"search.storage={url}", "out=sweep")
    wait_until(lambda: nodes_in("builders") == {"head", "second"}, sweep)
    cluster.lose("second")
    assert any("was lost" in line for line in sweep.stdout)
    Path("closed").unlink()
    ended = finish(sweep).succeeded()
    assert sorted(re.findall(r"^Trial +(\d)  ", ended.out, re.MULTILINE)) == list("0123")
    assert states_of("sweep") == ["complete"] * 4 and result_of("sweep")["status"] == "complete"
    assert Path("sweep/best/model.keras").is_file()
    password = urlsplit(url).password
    assert not files_with(password, ".") + files_with(password, cluster.folder)
    assert password not in ended.out + ended.err
