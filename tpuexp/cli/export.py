"""`tpuexp export`."""

from pathlib import Path

from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import UserError
from tpuexp.data.inventory import in_use
from tpuexp.deploy.exports.exporting import TITLES, export
from tpuexp.deploy.exports.metadata import metadata_file
from tpuexp.report.formatting import format_ms, format_size
from tpuexp.report.summaries import Change, display_path, show_changes
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.sweep_folder import open_run

_USUAL_AGREEMENT = 0.95


def main(arguments: list[str]) -> int:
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
        exported = export(run, options.format, options.quantize, path)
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
