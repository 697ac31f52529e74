"""`tpuexp export`, `compress` and `serve`, which take a trained run to production."""

import argparse
import os
import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from tpuexp import api
from tpuexp.cli.arguments import Parser, bounded, split_trainer_arguments
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task
from tpuexp.core.interrupts import Interrupted
from tpuexp.data.inventory import in_use
from tpuexp.deploy.compression.measures import measure_run
from tpuexp.deploy.compression.planning import Compression
from tpuexp.deploy.exports import exporting
from tpuexp.deploy.exports.exporting import TITLES
from tpuexp.deploy.exports.metadata import metadata_file
from tpuexp.report import summaries
from tpuexp.report.formatting import format_ms, format_number, format_size
from tpuexp.report.summaries import display_path
from tpuexp.report.terminal import Terminal, open_terminal, print_error
from tpuexp.runs.folder import output_folder, readable_folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

_USUAL_AGREEMENT = 0.95


def export(arguments: list[str]) -> int:
    parser = Parser("export", "Export a trained model, and compare its scores with the run's.")
    parser.add_run()
    parser.add_argument("--format", required=True, choices=TITLES)
    parser.add_argument("--quantize", choices=("dynamic", "float16", "int8"), help="litert only")
    parser.add_output("PATH", "the file or SavedModel folder")
    options = parser.parse(arguments)
    if options.quantize and options.format != "litert":
        raise UserError("--quantize only works with --format litert.")
    run, path = open_run(readable_folder(options.run)), Path(options.output).expanduser().resolve()
    with open_terminal() as terminal, in_use():
        exported = exporting.export(run, options.format, options.quantize, path)
        old, new, features = exported.before, exported.after, run.features()
        outputs = features.outputs
        metrics = [run.read("result.json")["metric"]]
        metrics += [features.metric_name(n, next(iter(f.metrics))) for n, f in outputs.items()]
        changes = [
            Change(f"validation {name}", old.metrics[name], new.metrics[name])
            for name in dict.fromkeys(metrics)
            if name in old.metrics and name in new.metrics
        ]
        changes.append(Change("size", *exported.sizes, format_size))
        changes.append(Change("latency", old.latency_ms, new.latency_ms, format_ms))
        terminal.line()
        title = f"{TITLES[options.format]} {options.quantize or ''}".strip()
        show_changes(terminal, ("run", title), changes)
        terminal.line()
        terminal.line(f"The predictions agree for {exported.agreement:.1%} of the examples.")
        if options.quantize in ("int8", "dynamic") and exported.agreement < _USUAL_AGREEMENT:
            milder = "dynamic" if options.quantize == "int8" else "float16"
            terminal.line(f"That is low. Try --quantize {milder}, which changes less.", "yellow")
        terminal.line(f"Saved in {display_path(path)}", "bold")
        terminal.line(f"Inputs and outputs are described in {display_path(metadata_file(path))}")
    return 0


_DEFAULTS: dict[str, JsonObject] = {
    "prune": {"sparsity": 0.8, "pattern": "magnitude"},
    "morphnet": {"budget": 0.5, "cost": "flops", "strength": None},
}
_COSTS = {
    "parameters": ("parameters", format_number),
    "nonzero_parameters": ("  nonzero", format_number),
    "flops": ("FLOPs", format_number),
    "nonzero_flops": ("  with nonzero weights", format_number),
    "compressed_bytes": ("compressed size", format_size),
    "latency_ms": ("latency", format_ms),
}


def compress(arguments: list[str]) -> int:
    options = _compress_parser().parse(arguments)
    request = _request(options)
    source = open_run(readable_folder(options.run))
    with open_terminal() as terminal, in_use(), output_folder(options.output, "") as path:
        out = RunFolder(path)
        compression = Compression(source, out, request, options.overrides)
        ended = api.run(compression.overrides())
        assert ended
        if (result := ended[1]).status != "complete":
            hint = "Try a lower hparams.learning_rate, and give -o a new folder."
            print_error([f"The run {result.status}: {result.reason}.", hint])
            return 1
        hardware = runtime.connect(out.experiment().trainer)
        with Task("Measuring"):
            old, new = (asdict(measure_run(run, result.metric, hardware)) for run in (source, out))
        compression.record(metric=result.metric, before=old, after=new)
        rows = [Change(f"validation {result.metric}", old["score"], new["score"])]
        rows += [Change(title, old[key], new[key], fmt) for key, (title, fmt) in _COSTS.items()]
        terminal.line()
        show_changes(terminal, ("before", "after"), rows)
        terminal.line()
        summaries.show_saved(terminal, path)
    return 0


def _compress_parser() -> Parser:
    parser = Parser("compress", "Make a trained model smaller, fine-tune it, and compare the two.")
    parser.add_run()
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="e.g. hparams.epochs=5")
    parser.add_argument("--method", required=True, choices=_DEFAULTS)
    parser.add_output("DIR", "the new run folder")
    prune, morphnet = (parser.add_argument_group(method) for method in _DEFAULTS)
    prune.add_argument(
        "--sparsity", type=bounded(float, 0.01, 0.999), help="fraction of zeros (default: 0.8)"
    )
    prune.add_argument("--pattern", choices=("magnitude", "two_of_four"), help="default: magnitude")
    morphnet.add_argument(
        "--budget", type=bounded(float, 0.001, 4), help="fraction of cost kept (default: 0.5)"
    )
    morphnet.add_argument("--cost", choices=("flops", "parameters"), help="default: flops")
    morphnet.add_argument(
        "--strength",
        type=bounded(float, 0, 1000),
        help="the penalty's weight (default: rises as needed); 0 shrinks all layers equally",
    )
    return parser


def _request(options: argparse.Namespace) -> JsonObject:
    """Return the method and its options, with defaults filled in."""
    request = {"method": options.method, **_DEFAULTS[options.method]}
    if options.pattern == "two_of_four":
        request["sparsity"] = 0.5
    for method, keys in _DEFAULTS.items():
        for key in keys:
            if (value := getattr(options, key)) is not None:
                if method != options.method:
                    raise UserError(f"--{key} only works with --method {method}.")
                request[key] = value
    return request


_TOKEN_VARIABLE = "TPUEXP_SERVE_TOKEN"


def serve(arguments: list[str]) -> int:
    options = _serve_parser().parse(arguments)
    if not re.fullmatch(r"\w[\w.-]*", options.name, re.ASCII):
        raise UserError("--name may only contain letters, digits, dots, _ and -.")
    if options.token is not None and not re.fullmatch(r"[!-~]+", options.token):
        raise UserError(
            f"The token, from --token or {_TOKEN_VARIABLE}, is empty or not plain ASCII."
        )
    from tpuexp.deploy.serving import server
    from tpuexp.deploy.serving.app import ServerSettings
    from tpuexp.deploy.serving.service import InferenceService, model_loader

    load = model_loader(*_model_and_trainer([options.model, *options.overrides]))
    max_body = round(options.max_body_mb * 1e6)
    with open_terminal() as terminal:
        try:
            server.serve(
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


def _serve_parser() -> Parser:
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


class Change(NamedTuple):
    """One measure of a model, before and after it was compressed or exported."""

    title: str
    before: float
    after: float
    format_cost: Callable[[float], str] | None = None
    """Set for a cost, which is compared as a ratio. A score is compared as a difference."""


def show_changes(terminal: Terminal, titles: tuple[str, str], changes: Sequence[Change]) -> None:
    rows = []
    for title, before, after, format_cost in changes:
        if format_cost:
            change = f"×{after / before:.2g}" if before else ""
        else:
            difference = round(after - before, 4) if abs(before) < 1e3 else after - before
            change = ("+" if difference > 0 else "") + format_number(difference)
        show = format_cost or format_number
        rows.append([title, show(before), show(after), change])
    terminal.table(["", *titles, "change"], rows)
