"""The entry point: runs the command, and turns its errors into messages and exit codes."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from tpuexp.core import interrupts
from tpuexp.core.context import current_context
from tpuexp.core.errors import ConfigError, JobError, UserError, disk_full, nearest
from tpuexp.core.timing import Timer
from tpuexp.training.runtime import set_environment


class Command(NamedTuple):
    module: str
    """In this package. Its `main(arguments)` returns the exit code."""
    arguments: str
    summary: str


# A module is imported only when its command runs, which keeps start-up fast.
# `tpuexp --help` lists the commands in this order. Without one, `train.py` runs.
COMMANDS = {
    "list": Command("listing", "[KIND]", "list problems, models and more"),
    "check": Command("check", "[KEY=VALUE ...] [--tpu TYPE]", "validate without training"),
    "doctor": Command("doctor", "", "show versions, devices and conflicts"),
    "init": Command("init", "DATA [--target COLUMN]", "infer an experiment from data"),
    "import": Command("importing", "FILE", "convert another tool's config"),
    "prepare": Command("prepare", "[KEY=VALUE ...]", "write the data as TFRecord shards"),
    "cache": Command("cache", "[--clear]", "show or clear the cache"),
    "evaluate": Command("evaluate", "RUN [DATA] [--json]", "score a trained run"),
    "predict": Command("predict", "RUN [DATA] -o FILE", "write predictions as CSV"),
    "report": Command("report", "RUN [RUN ...]", "write report.html, or compare runs"),
    "watch": Command("watch", "RUN", "follow a running job"),
    "compress": Command("compress", "RUN --method M -o DIR", "prune, or shrink with MorphNet"),
    "export": Command("export", "RUN --format F -o PATH", "export as SavedModel, LiteRT or ONNX"),
    "serve": Command("serve", "RUN_OR_EXPORT", "serve predictions over HTTP"),
    "submit": Command("submit", "vertex|tony [KEY=VALUE ...]", "run on Vertex AI or YARN"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    current_context().timer = Timer()
    set_environment()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from tpuexp.cli.output import interrupted_exit_code, print_error

    try:
        with interrupts.raising():
            return _dispatch(arguments)
    except KeyboardInterrupt as interruption:
        print_error(["Interrupted."])
        return interrupted_exit_code(interruption)
    except Exception as error:
        known = error if isinstance(error, UserError | JobError) else disk_full(error)
        if known is None:
            raise
        details = traceback.format_exc() if os.environ.get("HYDRA_FULL_ERROR") == "1" else ""
        print_error(str(known).splitlines(), details=details)
        return 1 if isinstance(known, JobError) else 2


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "-"
    if first in COMMANDS:
        module, arguments = COMMANDS[first].module, arguments[1:]
    elif "=" not in first and first[:1] not in "-~" and nearest(first, COMMANDS):
        # Any other word goes on to the parser of overrides, which has its own message.
        raise ConfigError.unknown("command", first, COMMANDS)
    else:
        module = "train"
    code: int = import_module(f"tpuexp.cli.{module}").main(arguments)
    return code
