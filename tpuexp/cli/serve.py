"""`tpuexp serve`."""

import os
import re
import signal

from tpuexp.cli.arguments import Parser, bounded
from tpuexp.cli.output import open_terminal
from tpuexp.cli.trained_run import split_trainer_arguments
from tpuexp.core.errors import UserError
from tpuexp.core.interrupts import Interrupted

_TOKEN_VARIABLE = "TPUEXP_SERVE_TOKEN"


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
    if not re.fullmatch(r"\w[\w.-]*", options.name, re.ASCII):
        raise UserError("--name may only contain letters, digits, dots, _ and -.")
    if options.token is not None and not re.fullmatch(r"[!-~]+", options.token):
        raise UserError(
            f"The token, from --token or {_TOKEN_VARIABLE}, is empty or not plain ASCII."
        )
    from tpuexp.deploy.serving.app import ServerSettings
    from tpuexp.deploy.serving.server import serve
    from tpuexp.deploy.serving.service import InferenceService, model_loader

    load = model_loader(*_model_and_trainer([options.model, *options.overrides]))
    max_body = round(options.max_body_mb * 1e6)
    with open_terminal() as terminal:
        try:
            serve(
                lambda: InferenceService(*load(), options.max_batch),
                options.host,
                options.port,
                ServerSettings(options.name, options.token, max_body, options.max_queue),
            )
        except Interrupted as interruption:
            if interruption.signal_number != signal.SIGTERM:
                raise
        terminal.line("Stopped.")
    return 0


def _model_and_trainer(arguments: list[str]) -> tuple[str, str]:
    trainer, (model, *others) = split_trainer_arguments(arguments)
    name = trainer.pop("name", "auto")
    if others or trainer or name not in ("auto", "cpu", "gpu"):
        raise UserError("serve takes one run or export, and trainer=auto, cpu or gpu.")
    return model, name


def _parser() -> Parser:
    parser = Parser("serve", "Serve predictions over HTTP, with TensorFlow Serving's REST API.")
    parser.add_argument("model", metavar="RUN_OR_EXPORT", help="a run, a sweep or an export")
    parser.add_argument("overrides", nargs="*", metavar="trainer=NAME", help="auto, cpu or gpu")
    for flag, kind, default, meaning in (
        ("--host", str, "127.0.0.1", "0.0.0.0 accepts other machines"),
        ("--port", bounded(int, 0, 65535), 8501, "0 picks a free port"),
        ("--name", str, "default", "the model's name in the routes"),
        ("--max-batch", bounded(int, 1, 4096), 32, "the largest batch; 1 turns batching off"),
        ("--max-queue", bounded(int, 1, 1e6), 2048, "how many examples may wait"),
        ("--max-body-mb", bounded(float, 0.001, 2000), 32, "the size limit for a request"),
    ):
        parser.add_argument(
            flag, type=kind, default=default, help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--token",
        default=os.environ.get(_TOKEN_VARIABLE),
        help=f"require this bearer token; set {_TOKEN_VARIABLE} to hide it from ps",
    )
    return parser
