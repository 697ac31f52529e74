import subprocess
import sys
from pathlib import Path

import pytest

from tpuexp import ConfigError, UserError, spawn

from commands import wait_until, write

CHILD = """
import os, sys, time
from tpuexp import ConfigError

print("noise while loading")

def main(request):
    if request == "refuse":
        raise ConfigError("Wrong.", "Fix it.", key="seed")
    if request == "crash":
        sys.exit("cannot reach postgresql://me:hush@db/studies")
    if request == "sleep":
        open("started", "w").close()
        time.sleep(600)
    return request, os.environ["GIVEN"], sys.orig_argv
"""
PARENT = """
import sys, time, tpuexp
child = tpuexp.spawn("child", "sleep", background=sys.argv[1] == "True")
print(child.process.pid, flush=True)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def child_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write("modules/child.py", CHILD).parent.resolve()))


def result_for(request):
    with spawn("child", request, {"GIVEN": "yes"}) as child:
        return child.result("The child", "Try again.")


def test_a_large_request_comes_back_and_stays_off_the_command_line():
    request, variable, command = result_for("hush" * 100_000)
    assert (request, variable) == ("hush" * 100_000, "yes") and "hush" not in str(command)


def test_a_config_error_is_raised_in_the_parent():
    with pytest.raises(ConfigError) as raised:
        result_for("refuse")
    assert (str(raised.value), raised.value.key) == ("Wrong.\nFix it.", "seed")


def test_a_crash_is_reported_without_passwords():
    with pytest.raises(UserError, match=r"(?s)The child ended with code 1.*me@db.*Try again"):
        result_for("crash")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("background", [False, True])
def test_the_child_ends_when_its_parent_is_killed(background):
    command = [sys.executable, "-c", PARENT, str(background)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            child = int(parent.stdout.readline())
            wait_until(Path("started").exists, parent)
        finally:
            parent.kill()
    # The link is gone once the process has ended, even if nobody has reaped it.
    wait_until(lambda: not Path(f"/proc/{child}/exe").exists(), timeout=60)
