"""The entry point: picks the command, and turns how it ended into an exit code."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from tpuexp.core import interrupts, timing
from tpuexp.core.errors import ConfigError, JobError, UserError, disk_full, nearest
from tpuexp.training.runtime import set_environment

_OF_THE_SAME_NAME = (
    "check doctor init prepare cache evaluate predict report watch compress export serve submit"
)
_COMMANDS = {"list": "listing", "import": "importing"} | {n: n for n in _OF_THE_SAME_NAME.split()}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    timing.restart()
    set_environment()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from tpuexp.cli.output import complain

    try:
        with interrupts.raising():
            return _dispatch(arguments)
    except KeyboardInterrupt as interruption:
        complain(["Interrupted."])
        return 128 + int(getattr(interruption, "signal_number", signal.SIGINT))
    except Exception as error:
        mistake = error if isinstance(error, UserError | JobError) else disk_full(error)
        if mistake is None:
            raise
        full = traceback.format_exc() if os.environ.get("HYDRA_FULL_ERROR") == "1" else ""
        complain(str(mistake).splitlines(), details=full)
        return 1 if isinstance(mistake, JobError) else 2


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "-"
    if first in _COMMANDS:
        module, arguments = _COMMANDS[first], arguments[1:]
    elif "=" not in first and first[:1] not in "-~" and nearest(first, _COMMANDS):
        raise ConfigError.unknown("command", first, _COMMANDS)
    else:
        module = "train"
    code: int = import_module(f"tpuexp.cli.{module}").main(arguments)
    return code
