import gc
import os
import shutil
import sys
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tpuexp.catalog import lookup
from tpuexp.core import events
from tpuexp.training.runtime import set_environment

import commands
import forks
import samples

# Importing it closes every logging handler's stream that is not sys.stderr at that moment.
with suppress(ImportError):
    import_module("submitit")
set_environment()
# The README's command compiles nothing ahead, so each process would compile TensorFlow again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Should a test open a bucket or seek credentials by mistake, it must not leave this machine.
_CLOSED_PORT = "127.0.0.1:9"
os.environ |= {
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": _CLOSED_PORT,
    "GCE_METADATA_IP": _CLOSED_PORT,
    "STORAGE_EMULATOR_HOST": f"http://{_CLOSED_PORT}",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}
if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, and more threads would only spin
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# For the processes that start from here, xdist's too. Page faults are a tenth of a small run.
os.environ.setdefault(
    "GLIBC_TUNABLES",
    "glibc.malloc.hugetlb=1:glibc.malloc.arena_max=1:"
    f"glibc.malloc.mmap_threshold={2**30}:glibc.malloc.trim_threshold={2**30}",
)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Package installs need the real settings back.
ORIGINAL_ENVIRONMENT = dict(os.environ)


def pytest_collection_modifyitems(items):
    # The longest go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: not item.get_closest_marker("real_data"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of TensorFlow


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """A cache of the tests' own, and every request but to loopback refused on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPUEXP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        patch.setenv("TPU_SKIP_MDS_QUERY", "1")
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            patch.setenv(name, f"http://127.0.0.1:{samples.free_port()}")
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "127.0.0.1,localhost")
        for name in ("TPU_NAME", "HYDRA_FULL_ERROR", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def forked_processes(request):
    marker = request.node.get_closest_marker("forks")
    with forks.forking() if marker and marker.args != (False,) else nullcontext():
        yield


@pytest.fixture
def worker_thread(monkeypatch):
    """Sweeps in the test's process train in a thread, which keeps its models between tests.

    Call it with a `script` (see `ThreadWorker`) to answer jobs without training them.
    """
    import workers

    def use(script):
        start_worker = partial(workers.ThreadWorker, script)
        monkeypatch.setattr("tpuexp.search.study_run.WorkerProcess", start_worker)

    use(lambda job: None)
    monkeypatch.setattr("tpuexp.search.workers.early.EarlyWorker.start", lambda *given: None)
    return use


@pytest.fixture(autouse=True)
def reports_only_where_read(request, monkeypatch):
    """A report takes 5 MB, and up to a second for a table. `tpuexp report` writes one anyway."""
    if not request.node.get_closest_marker("reports"):
        monkeypatch.setattr("tpuexp.report.page.render.write_reports", lambda folder: None)
        if explaining := sys.modules.get("tpuexp.training.explaining"):  # it loads TensorFlow
            monkeypatch.setattr(explaining, "has_columns", lambda features: False)
            monkeypatch.setattr(explaining, "explained_output", lambda features: None)


@pytest.fixture(autouse=True)
def ensembles_only_where_read(request, monkeypatch):
    """Making one takes a second or more. A sweep in another process makes one regardless."""
    if not request.node.get_closest_marker("ensembles"):
        monkeypatch.setattr("tpuexp.search.plan.StudyPlan.ensemble_size", 0)


@pytest.fixture(scope="session")
def shared_quick_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick") / "run"
    commands.tpuexp(*commands.QUICK, f"out={folder}").succeeded()
    return folder


@pytest.fixture
def quick_run(shared_quick_run, tmp_path):
    """A copy, in ./run, of a linear model trained on the digits for two epochs."""
    return shutil.copytree(shared_quick_run, tmp_path / "run")


@pytest.fixture
def online_environment():
    return dict(ORIGINAL_ENVIRONMENT)


@pytest.fixture
def default_allocator(monkeypatch):
    """For a test that measures the memory of a new interpreter."""
    monkeypatch.delenv("GLIBC_TUNABLES")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUEXP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def plugins(tmp_path):
    """The test plugins, for a command that runs in a process of its own."""
    shutil.copytree(commands.PLUGINS, tmp_path / "plugins")


@pytest.fixture
def scratch_registry(monkeypatch):
    """Whatever the test registers is forgotten after it."""
    lookup.entries("model")
    copy = {kind: dict(known) for kind, known in lookup._entries.items()}
    monkeypatch.setattr(lookup, "_entries", copy)


@pytest.fixture
def notices():
    texts = []

    def keep(event):
        if isinstance(event, events.Notice):
            texts.append(event.text)

    with events.listening(keep):
        yield texts


@pytest.fixture
def photos(tmp_path):
    return samples.class_folders(tmp_path / "photos")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return samples.small_backbone(tmp_path_factory.mktemp("backbone") / "small.keras")


@pytest.fixture
def assets():
    """The folder with data/flower_photos, data/petals and weights/efficientnet_lite0.keras."""
    folder = os.environ.get("TPUEXP_TEST_ASSETS")
    if not folder or not Path(folder, "data").is_dir():
        pytest.skip("TPUEXP_TEST_ASSETS does not name a folder with the public data sets")
    return Path(folder)
