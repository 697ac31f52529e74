"""`tpuexp export`, `compress` and `serve`, which take a trained run to production."""

import argparse
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path

from tpuexp import api
from tpuexp.catalog.loss import Direction
from tpuexp.cli.arguments import Parser, bounded, matching, split_trainer_arguments
from tpuexp.core.errors import JobError, UserError
from tpuexp.core.interrupts import Interrupted
from tpuexp.core.sizes import format_size
from tpuexp.data.budget import in_use
from tpuexp.deploy.compression.planning import PLANNING_FILES, Compression
from tpuexp.deploy.exports import exporting
from tpuexp.deploy.exports.exporting import TITLES
from tpuexp.deploy.exports.metadata import metadata_file
from tpuexp.report.formatting import format_ms, format_number
from tpuexp.report.summaries import display_path, show_saved
from tpuexp.report.terminal import Terminal, open_terminal
from tpuexp.runs.folder import output_folder, readable_folder
from tpuexp.runs.overwriting import check_destination, check_out, inputs_in
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run
from tpuexp.typing import JsonObject

_USUAL_LOSS = 0.02  # the share of a score that quantizing may cost without a warning
_MILDER = {
    "int8": "--quantize dynamic",
    "dynamic": "--quantize float16",
    "float16": "no --quantize",
}
_METHOD_DEFAULTS: dict[str, JsonObject] = {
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
_TOKEN_VARIABLE = "TPUEXP_SERVE_TOKEN"


def export(parser: Parser, arguments: list[str]) -> None:
    """Export a trained model, and compare its scores with the run's."""
    parser.add_run()
    parser.add_argument("--format", required=True, choices=TITLES)
    parser.add_argument("--quantize", choices=("dynamic", "float16", "int8"), help="litert only")
    parser.add_output("PATH", "the file or SavedModel folder to write")
    options = parser.parse(arguments)
    if options.quantize and options.format != "litert":
        raise UserError("--quantize only works with --format litert.")
    folder, path = readable_folder(options.run), Path(options.output).expanduser().resolve()
    run = open_run(folder)
    inputs = [*inputs_in(folder), *inputs_in(run.path)]
    for written in [path] if options.format == "savedmodel" else [path, metadata_file(path)]:
        check_destination(written, inputs)
    with open_terminal() as terminal, in_use():
        old, new, agreement = exporting.export(run, options.format, options.quantize, path)
        # Compare the run's own metric, and the first metric of each output.
        features, metrics = run.features(), [run.read("result.json")["metric"]]
        for name, output in features.outputs.items():
            metrics.append(features.metric_name(name, next(iter(output.metrics))))
        scores = {
            name: (old.metrics[name], new.metrics[name])
            for name in metrics
            if name in old.metrics and name in new.metrics
        }
        rows = [_score_row(name, *pair) for name, pair in scores.items()]
        rows.append(_cost_row("size", format_size, _size(run.model_file), _size(path)))
        rows.append(_cost_row("latency", format_ms, old.latency_ms, new.latency_ms))
        title = f"{TITLES[options.format]} {options.quantize or ''}".strip()
        _show_changes(terminal, "run", title, rows)
        terminal.line(f"The predictions agree for {agreement:.1%} of the examples.")
        directions = features.directions()
        worse = [name for name, pair in scores.items() if _is_worse(*pair, directions[name])]
        if options.quantize and worse:
            advice = f"Try {_MILDER[options.quantize]}, which changes less."
            terminal.line(f"The export's {worse[0]} is much worse. {advice}", "yellow")
        terminal.line(f"Saved in {display_path(path)}", "bold")
        terminal.line(f"Inputs and outputs are described in {display_path(metadata_file(path))}")


def _is_worse(before: float, after: float, direction: Direction) -> bool:
    lost = before - after if direction == "maximize" else after - before
    return lost > _USUAL_LOSS * abs(before)


def _size(path: Path) -> int:
    """Return the bytes in a model's file or folder, without its metadata."""
    files = {path, *path.rglob("*")} - {metadata_file(path)}
    return sum(file.stat().st_size for file in files if file.is_file())


def compress(parser: Parser, arguments: list[str]) -> None:
    """Make a trained model smaller, fine-tune it, and compare the two."""
    parser.add_run()
    parser.add_overrides("e.g. hparams.epochs=5")
    parser.add_argument("--method", required=True, choices=_METHOD_DEFAULTS)
    parser.add_output("DIR", "the new run folder")
    add = parser.add_argument_group("prune: set the smallest weights to zero").add_argument
    add("--sparsity", type=bounded(float, 0.01, 0.999), help="fraction of zeros (default: 0.8)")
    add("--pattern", choices=("magnitude", "two_of_four"), help="default: magnitude")
    add = parser.add_argument_group("morphnet: give convolutions fewer filters").add_argument
    add("--budget", type=bounded(float, 0.001, 4), help="fraction of cost kept (default: 0.5)")
    add("--cost", choices=("flops", "parameters"), help="default: flops")
    strength = "the penalty's weight (default: rises as needed); 0 shrinks all layers equally"
    add("--strength", type=bounded(float, 0, 1000), help=strength)
    options = parser.parse(arguments)
    request = _compression_request(options)
    source = open_run(readable_folder(options.run))
    with open_terminal() as terminal, in_use(), output_folder(options.output, "") as path:
        _check_compression_out(RunFolder(path), source)
        compression = Compression(source, RunFolder(path), request, options.overrides)
        ended = api.run(compression.overrides())
        assert ended  # only a job of several tasks can return None
        _, result = ended
        if result.status != "complete":
            hint = "Try a lower hparams.learning_rate, and give -o a new folder."
            raise JobError(f"The run {result.status}: {result.reason}.", hint)
        old, new = compression.measure(result.metric)
        rows = [_score_row(result.metric, old["score"], new["score"])]
        for key, (title, show) in _COSTS.items():
            rows.append(_cost_row(title, show, old[key], new[key]))
        _show_changes(terminal, "before", "after", rows)
        if result.trained_on_validation:
            terminal.line("Both scores are on a split that was trained on.", "yellow")
        show_saved(terminal, path)


def _check_compression_out(out: RunFolder, source: RunFolder) -> None:
    """Check before planning, which writes to the folder before the run starts."""
    if not out.is_started:
        check_out(out, [source.experiment()], "-o")
        for name in PLANNING_FILES:
            check_destination(out.path / name, inputs_in(source.path))


def _compression_request(options: argparse.Namespace) -> JsonObject:
    """Return the method and its options, with defaults filled in."""
    request = {"method": options.method, **_METHOD_DEFAULTS[options.method]}
    if options.pattern == "two_of_four":
        request["sparsity"] = 0.5
    for method, keys in _METHOD_DEFAULTS.items():
        for key in keys:
            if (value := getattr(options, key)) is not None:
                if method != options.method:
                    raise UserError(f"--{key} only works with --method {method}.")
                request[key] = value
    return request


def _show_changes(terminal: Terminal, before: str, after: str, rows: list[list[str]]) -> None:
    terminal.line()
    terminal.table(["", before, after, "change"], rows)
    terminal.line()


def _score_row(metric: str, before: float, after: float) -> list[str]:
    difference = round(after - before, 4) if abs(before) < 1e3 else after - before
    change = ("+" if difference > 0 else "") + format_number(difference)
    return [f"validation {metric}", format_number(before), format_number(after), change]


def _cost_row(title: str, show: Callable[[float], str], before: float, after: float) -> list[str]:
    return [title, show(before), show(after), f"×{after / before:.2g}" if before else ""]


def serve(parser: Parser, arguments: list[str]) -> None:
    """Serve predictions over HTTP, with TensorFlow Serving's REST API."""
    add = parser.add_argument
    add("model", metavar="RUN_OR_EXPORT", help="a run, a sweep or an export")
    parser.add_overrides("auto, cpu or gpu", form="trainer=NAME")
    name = matching(r"\w[\w.-]*", "made of letters, digits, dots, _ and -")
    for flag, kind, default, meaning in (
        ("--host", str, "127.0.0.1", "0.0.0.0 accepts other machines"),
        ("--port", bounded(int, 0, 65535), 8501, "0 picks a free port"),
        ("--name", name, "default", "the model's name in the routes"),
        ("--max-batch", bounded(int, 1, 4096), 32, "the largest batch; 1 turns batching off"),
        ("--max-queue", bounded(int, 1, 1e6), 2048, "how many examples may wait"),
        ("--max-body-mb", bounded(float, 0.001, 2000), 32, "the size limit for a request"),
    ):
        add(flag, type=kind, default=default, help=f"{meaning} (default: {default})")
    add("--token", help=f"require this bearer token; set {_TOKEN_VARIABLE} to hide it from ps")
    options = parser.parse(arguments)
    token = os.environ.get(_TOKEN_VARIABLE) if options.token is None else options.token
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"The token (--token or {_TOKEN_VARIABLE}) is empty or not plain ASCII.")
    trainer, (model, *others) = split_trainer_arguments([options.model, *options.overrides])
    device = trainer.pop("name", "auto")
    if others or trainer or device not in ("auto", "cpu", "gpu"):
        raise UserError("serve takes one run or export, and trainer=auto, cpu or gpu.")
    from tpuexp.deploy.serving import server
    from tpuexp.deploy.serving.app import ServerSettings
    from tpuexp.deploy.serving.service import service_loader

    load = service_loader(model, device, options.max_batch)
    max_body = round(options.max_body_mb * 1e6)
    settings = ServerSettings(options.name, token, max_body, options.max_queue)
    with open_terminal() as terminal:
        try:
            server.serve(load, options.host, options.port, settings)
        except Interrupted as interruption:
            if interruption.signal_number != signal.SIGTERM:  # the normal way to stop a server
                raise
        terminal.line("Stopped.")
