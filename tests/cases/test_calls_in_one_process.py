"""Each call of `tpuexp.run` is whole, whatever another call in its process does."""

import sys

import pytest

from commands import finish, history_of, start, write

PLUGIN = """
import pathlib, time, tpuexp

@tpuexp.register("{name}")
class Mine(tpuexp.Model):
    def build(self, graph):
        return graph.encoded()

{last_line}
"""
AFTER_A_FAILURE = """
import pathlib, tpuexp

def call():
    try:
        tpuexp.run("model=last model.depht=1")
    except tpuexp.UserError as error:
        print(error.args[0])

call()
call()
pathlib.Path("needed").touch()
call()
"""
IN_TWO_THREADS = """
import os, sys, tpuexp
from concurrent.futures import ThreadPoolExecutor

def train(epochs):
    return tpuexp.run(f"model=slow hparams.epochs={epochs} out=run{epochs}").status

with ThreadPoolExecutor(2) as pool:
    statuses = list(pool.map(train, [2, 3]))
print(*statuses, file=sys.stderr)
"""


def python(script):
    return finish(start(command=[sys.executable, "-c", script])).succeeded()


def test_a_plugin_that_failed_is_tried_again_with_those_after_it():
    write("plugins/first.py", PLUGIN.format(name="first", last_line="open('needed').close()"))
    write("plugins/last.py", PLUGIN.format(name="last", last_line=""))
    failed = "The plugin from plugins/first.py failed to load."
    assert python(AFTER_A_FAILURE).out.splitlines() == [failed, failed, "Unknown key model.depht."]


@pytest.mark.slow
def test_the_first_two_runs_of_a_process_may_be_in_two_threads():
    write("plugins/early.py", "import time; time.sleep(1)")
    write("plugins/slow.py", PLUGIN.format(name="slow", last_line=""))
    assert "complete complete" in python(IN_TWO_THREADS).err  # which is still connected
    assert [[row["epoch"] for row in history_of(f"run{n}")] for n in (2, 3)] == [[1, 2], [1, 2, 3]]
