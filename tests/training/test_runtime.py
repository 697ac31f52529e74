import signal
import sys

import pytest

from commands import in_a_process

WRITES_AND_ENDS = """
import os, resource, sys
from tpuexp.training import runtime
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
runtime.set_environment()
with runtime.hold_stderr():
    os.write(2, b"F0000 Check failed: the chip is in use")
    if sys.argv[1] == "abort":
        os.abort()
"""


@pytest.mark.parametrize(
    ("end", "code", "shown"),
    [("abort", -signal.SIGABRT, "F0000 Check failed: the chip is in use"), ("return", 0, "")],
)
def test_what_native_code_wrote_is_shown_only_if_it_aborts(end, code, shown):
    ended = in_a_process(end, command=[sys.executable, "-c", WRITES_AND_ENDS])
    assert (ended.code, ended.err) == (code, shown)
