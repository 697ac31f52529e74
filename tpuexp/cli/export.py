"""`tpuexp export`."""

from pathlib import Path

from tpuexp.cli.arguments import Parser
from tpuexp.cli.output import open_terminal
from tpuexp.core.errors import UserError
from tpuexp.data.inventory import in_use
from tpuexp.deploy.exports.description import description_file
from tpuexp.deploy.exports.exporting import TITLES, export
from tpuexp.report.changes import Change, milliseconds, show_changes
from tpuexp.report.summaries import shown_path
from tpuexp.report.text import size
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.sweep_folder import open_run

_USUAL_AGREEMENT = 0.95


def main(arguments: list[str]) -> int:
    parser = Parser("export", "Write a run's model for another runtime, and score it there.")
    parser.add_argument("run", metavar="RUN", help="a run folder, or a sweep folder for its best")
    parser.add_argument("--format", required=True, choices=TITLES)
    parser.add_argument("--quantize", choices=("dynamic", "float16", "int8"), help="for litert")
    parser.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="a file; for savedmodel, a folder"
    )
    options = parser.read(arguments)
    if options.quantize and options.format != "litert":
        raise UserError("--quantize goes with --format litert.")
    if "://" in options.output:
        raise UserError("export writes to this machine.", "Give -o a path.")
    run, path = open_run(readable_folder(options.run)), Path(options.output).expanduser().resolve()
    with open_terminal() as terminal, in_use():
        exported = export(run, options.format, options.quantize, path)
        old, new, features = exported.before, exported.after, run.features()
        firsts = (
            features.metric_name(n, next(iter(f.metrics))) for n, f in features.outputs.items()
        )
        metrics = dict.fromkeys([run.read("result.json")["metric"], *firsts])
        changes = [
            *(
                Change(f"validation {name}", old.metrics[name], new.metrics[name])
                for name in metrics
                if name in old.metrics and name in new.metrics
            ),
            Change("size", old.size_bytes, new.size_bytes, size),
            Change("latency", old.latency_ms, new.latency_ms, milliseconds),
        ]
        terminal.line()
        title = f"{TITLES[options.format]} {options.quantize or ''}".strip()
        show_changes(terminal, ("run", title), changes)
        terminal.line()
        terminal.line(f"They give the same answer for {exported.agreement:.1%} of the examples.")
        if options.quantize in ("int8", "dynamic") and exported.agreement < _USUAL_AGREEMENT:
            milder = "dynamic" if options.quantize == "int8" else "float16"
            terminal.line(f"That is a large change; --quantize {milder} makes less.", "yellow")
        terminal.line(f"Saved in {shown_path(path)}", "bold")
        terminal.line(
            f"Its inputs and outputs are described in {shown_path(description_file(path))}"
        )
    return 0
