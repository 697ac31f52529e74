"""`tpuexp compress`."""

import argparse
from dataclasses import asdict

from tpuexp import api
from tpuexp.cli.arguments import Parser, bounded
from tpuexp.cli.output import open_terminal, print_error
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task
from tpuexp.data.inventory import in_use
from tpuexp.deploy.compression.measures import measure_run
from tpuexp.deploy.compression.planning import Compression
from tpuexp.report import summaries
from tpuexp.report.formatting import format_ms, format_number, format_size
from tpuexp.report.summaries import Change, show_changes
from tpuexp.runs.folder import output_folder, readable_folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_run
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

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


def main(arguments: list[str]) -> int:
    options = _parser().parse(arguments)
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


def _parser() -> Parser:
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
