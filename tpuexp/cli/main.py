"""The entry point: runs the command, and turns its errors into messages and exit codes."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pkgutil import resolve_name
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
    "list": Command("listing:main", "[KIND]", "list problems, models and more"),
    "check": Command(
        "experiments:check", "[KEY=VALUE ...] [--tpu TYPE]", "validate without training"
    ),
    "doctor": Command("doctor:main", "", "show versions, devices and conflicts"),
    "init": Command("experiments:init", "DATA [--target COLUMN]", "infer an experiment from data"),
    "import": Command("experiments:import_config", "FILE", "convert another tool's config"),
    "prepare": Command("data:prepare", "[KEY=VALUE ...]", "write the data as TFRecord shards"),
    "cache": Command("data:cache", "[--clear]", "show or clear the cache"),
    "evaluate": Command("inference:evaluate", "RUN [DATA] [--json]", "score a trained run"),
    "predict": Command("inference:predict", "RUN [DATA] -o FILE", "write predictions as CSV"),
    "report": Command("reports:report", "RUN [RUN ...]", "write report.html, or compare runs"),
    "watch": Command("reports:watch", "RUN", "follow a running job"),
    "compress": Command(
        "deployment:compress", "RUN --method M -o DIR", "prune, or shrink with MorphNet"
    ),
    "export": Command(
        "deployment:export", "RUN --format F -o PATH", "export as SavedModel, LiteRT or ONNX"
    ),
    "serve": Command("deployment:serve", "RUN_OR_EXPORT", "serve predictions over HTTP"),
    "submit": Command("submit:main", "vertex|tony [KEY=VALUE ...]", "run on Vertex AI or YARN"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    current_context().timer = Timer()
    set_environment()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from tpuexp.report.terminal import print_error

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
        module = "train:main"
    code: int = resolve_name(f"tpuexp.cli.{module}")(arguments)
    return code


def interrupted_exit_code(interruption: KeyboardInterrupt) -> int:
    """Return 128 plus the signal's number, as a shell does."""
    return 128 + int(getattr(interruption, "signal_number", signal.SIGINT))
