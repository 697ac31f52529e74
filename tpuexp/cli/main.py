"""The entry point: runs the command, and turns its errors into messages and exit codes.

Its imports are inside its functions, so that Ctrl-C is handled from the first moment.
"""

import os
import signal
import sys
from collections.abc import Sequence

# To add a command, write a function `(parser, arguments)` in this package and give it a row here:
# where the function is, and its usage and summary for `tpuexp --help`. The function's docstring
# heads the command's own --help. It raises UserError to exit with 2, and JobError to exit with 1.
# A module is imported only when one of its commands runs, which keeps start-up fast.
COMMANDS = {
    "list": ("listing:list_entries", "[KIND]", "list problems, models and more"),
    "check": ("experiments:check", "[KEY=VALUE ...] [--tpu TYPE]", "validate without training"),
    "doctor": ("doctor:doctor", "", "show versions, devices and conflicts"),
    "init": ("experiments:init", "DATA [--target COLUMN]", "infer an experiment from data"),
    "schema": ("listing:schema", "", "print a JSON Schema, for editors"),
    "import": ("experiments:import_config", "FILE", "convert another tool's config"),
    "prepare": ("data:prepare", "[KEY=VALUE ...]", "write the data as TFRecord shards"),
    "cache": ("data:cache", "[--clear] [--budget GB]", "show, clear or limit the cache"),
    "evaluate": ("inference:evaluate", "RUN [DATA] [--json]", "score a trained run"),
    "predict": ("inference:predict", "RUN [DATA] -o FILE", "write predictions as CSV"),
    "explain": ("inference:explain", "RUN [DATA] [--json]", "show which columns a run relies on"),
    "runs": ("runs:runs", "[DIR] [--json]", "list, filter and rank runs and sweeps"),
    "report": ("reports:report", "RUN [RUN ...] | DIR", "write report.html, or compare runs"),
    "watch": ("reports:watch", "RUN", "follow a running job"),
    "sync": ("sync:sync", "RUN [trackers=[NAME]]", "send a run to MLflow or W&B"),
    "ensemble": ("ensemble:ensemble", "RUN... -o DIR", "join runs into one model"),
    "compress": ("deployment:compress", "RUN --method M -o DIR", "prune, or shrink with MorphNet"),
    "export": ("deployment:export", "RUN --format F -o PATH", "save as SavedModel, LiteRT or ONNX"),
    "serve": ("deployment:serve", "RUN_OR_EXPORT", "serve predictions over HTTP"),
    "submit": ("submit:submit", "vertex|tony [KEY=VALUE ...]", "run on Vertex AI or YARN"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        from tpuexp.cli.streams import standard_streams

        with standard_streams():
            return _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt as interruption:
        return interrupted_exit_code(interruption)


def _run(arguments: list[str]) -> int:
    import traceback

    from tpuexp.core import interrupts
    from tpuexp.core.errors import JobError, UserError, disk_full

    try:
        with interrupts.raising():
            code = _dispatch(arguments)
            sys.stdout.flush()  # here, where a full disk is reported
            return code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise
    except Exception as error:
        from tpuexp.report.terminal import print_error

        known = error if isinstance(error, UserError | JobError) else disk_full(error)
        if known is None:  # a bug, which needs its traceback
            raise
        details = traceback.format_exc() if os.environ.get("HYDRA_FULL_ERROR") == "1" else ""
        print_error(str(known).splitlines(), details=details)
        return 1 if isinstance(known, JobError) else 2


def _dispatch(arguments: list[str]) -> int:
    from inspect import getdoc
    from pkgutil import resolve_name

    from tpuexp.core.context import current_context
    from tpuexp.core.errors import ConfigError, nearest
    from tpuexp.core.invocation import Invocation
    from tpuexp.core.timing import Timer
    from tpuexp.training.runtime import set_environment

    current_context().timer = Timer()
    current_context().invocation = Invocation(arguments)
    set_environment()
    from tpuexp.cli.arguments import Parser

    first = arguments[0] if arguments else "-"
    if first in COMMANDS:
        name, location, arguments = first, COMMANDS[first][0], arguments[1:]
    elif "=" not in first and first[:1] not in "-~" and nearest(first, COMMANDS):
        # Any other word goes on to the parser of overrides, which has its own message.
        raise ConfigError.unknown("command", first, COMMANDS)
    else:
        name, location = "", "train:train"
    command = resolve_name(f"tpuexp.cli.{location}")
    from tpuexp.data.budget import in_use

    with in_use(evicts=False):  # the commands that fill the cache evict, and say so
        return command(Parser(name, getdoc(command)), arguments) or 0


def interrupted_exit_code(interruption: KeyboardInterrupt) -> int:
    """Return 128 plus the signal's number, as a shell does."""
    return 128 + int(getattr(interruption, "signal_number", signal.SIGINT))
