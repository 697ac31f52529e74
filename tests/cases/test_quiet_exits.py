"""A closed pipe, Ctrl-C and a killed parent end a process without noise or leftovers."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from commands import COMMAND, finish, start, wait_until, write


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        ("--cfg job", ""),
        pytest.param("--cfg job", "1", marks=pytest.mark.slow),
        pytest.param("--help", "", marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_ends_the_output_quietly(arguments, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, *arguments.split()]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (0, "")


def on_start_up(code, monkeypatch):
    """Have every new interpreter run this code first."""
    monkeypatch.setenv("PYTHONPATH", str(write("site/sitecustomize.py", code).parent.resolve()))


INTERRUPTED_IMPORT = """
import os, signal, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if {disguised}:  # as an extension module does
                    raise ImportError("initialization failed") from None
                raise

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
"""


@pytest.mark.parametrize(("module", "disguised"), [("dataclasses", False), ("hydra", True)])
def test_ctrl_c_during_imports_prints_no_traceback(module, disguised, monkeypatch):
    on_start_up(INTERRUPTED_IMPORT.format(module=module, disguised=disguised), monkeypatch)
    ended = finish(start("--cfg", "job"))
    assert "Traceback" not in ended.err
    assert ended.code == 130


# A child hangs as it loads its library, or with HANG=start before it has run any code of tpuexp's.
HANGING_CHILD = """
import os, sys, time

def announce():
    with open("child.partial", "w") as file:
        file.write(str(os.getpid()))
    os.rename("child.partial", "child")

class Finder:
    def find_spec(self, name, path, target=None):
        if name in ("tensorflow", "jax", "tensorflow_datasets"):
            if not os.path.exists("child"):
                announce()
            time.sleep(600)

first = int(os.environ.setdefault("FIRST_PROCESS", str(os.getpid())))
if first != os.getpid():
    sys.meta_path.insert(0, Finder())
    if os.environ["HANG"] == "start":
        time.sleep(0.2)  # by which time the parent has sent its request
        announce()
        while os.getppid() == first:
            time.sleep(0.02)
"""
BACKGROUND = "import time, tpuexp; run = tpuexp.run('model=linear', wait=False); time.sleep(600)"
PARENTS = {
    "background run": [sys.executable, "-c", BACKGROUND],
    "TFDS": [*COMMAND, "problem=tfds", "problem.dataset=mnist"],
    "TPU compiler": [*COMMAND, "check", "model=linear", "trainer=jax", "--tpu", "v5e-8"],
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("parent", "when"),
    [
        pytest.param("TFDS", "start", marks=pytest.mark.slow),
        pytest.param("TFDS", "import", marks=pytest.mark.slow),
        pytest.param("background run", "import", marks=pytest.mark.slow),
        pytest.param("TPU compiler", "import", marks=pytest.mark.extras),
    ],
)
def test_a_child_ends_when_its_parent_is_killed(parent, when, monkeypatch):
    on_start_up(HANGING_CHILD, monkeypatch)
    write("site/tensorflow_datasets.py", "")
    monkeypatch.setenv("HANG", when)
    with start(command=PARENTS[parent]) as process:
        try:
            wait_until(Path("child").exists, process)
        finally:
            process.kill()
    child = int(Path("child").read_text())
    try:
        # The link is gone once the process has ended, even if nobody has reaped it.
        wait_until(lambda: not Path(f"/proc/{child}/exe").exists(), timeout=30)
    except AssertionError:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        raise
