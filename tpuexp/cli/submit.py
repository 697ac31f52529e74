"""`tpuexp submit`."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tpuexp.cli.arguments import Parser, add_config_arguments, matching, parse_overrides
from tpuexp.cloud import tony
from tpuexp.cloud.submission import Submission
from tpuexp.cloud.vertex_machines import DEFAULT_MACHINE, TPUS, choose_gpus, machine_spec
from tpuexp.cloud.vertex_request import VertexOptions, build_request, send
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.report.terminal import open_terminal


def submit(parser: Parser, arguments: list[str]) -> None:
    """Run on Vertex AI or YARN. Each service has its own --help."""
    services = {"vertex": _vertex, "tony": _tony}
    first = arguments[0] if arguments else "-"
    if first not in services:
        if first.isalpha():
            raise ConfigError.unknown("service", first, services)
        parser.usage = "tpuexp submit vertex|tony [KEY=VALUE ...] [-m] [--dry-run]"
        parser.parse_known_args(arguments)  # for --help
        parser.error("name the service first: vertex or tony")
    # Notices go to stderr, so that a request or a command can be piped.
    with open_terminal(sys.stderr):
        services[first](arguments[1:])


def _vertex(arguments: list[str]) -> None:
    options = _vertex_parser().parse(arguments)
    for flag, placeholder in {"project": "PROJECT", "image": "IMAGE"}.items():
        if not (getattr(options, flag) or options.dry_run):
            raise UserError(f"Submitting needs --{flag}. See `tpuexp submit vertex --help`.")
        setattr(options, flag, getattr(options, flag) or placeholder)
    gpus = choose_gpus(options.accelerator, options.accelerators, options.machine)
    job = _job(options, has_accelerator=bool(options.tpu or gpus))
    is_tuning = options.multirun and not (options.tpu or options.custom_job)
    machine = machine_spec(job, options.machine, options.tpu, gpus, is_tuning=is_tuning)
    place = VertexOptions(
        project=options.project,
        region=options.region,
        image=options.image,
        bucket=options.bucket or ("BUCKET" if options.dry_run else None),
        machine=machine,
        workers=options.workers,
        servers=options.ps,
        spot=options.spot,
        service_account=options.service_account,
        in_image=[folder.absolute() for folder in options.in_image],
    )
    request = build_request(job, place, is_tuning=is_tuning)
    if options.dry_run:
        print(json.dumps(request.to_json(), indent=2))
        return
    name = send(request, options.endpoint or f"https://{options.region}-aiplatform.googleapis.com")
    with open_terminal() as terminal:
        terminal.line(f"Created the {request.kind} {name}", "bold")
        out = f"{request.out}/TRIAL/model" if is_tuning else request.out
        terminal.line(f"Results go to {shlex.quote(out)}")


def _vertex_parser() -> Parser:
    parser = _parser("vertex", "Send a run or a sweep to Vertex AI.")
    add = parser.add_argument
    project = matching(r"[\w.:-]+", "a project id")
    add("--project", type=project, metavar="ID", help="default: $GOOGLE_CLOUD_PROJECT")
    parser.set_defaults(project=os.environ.get("GOOGLE_CLOUD_PROJECT"))
    region = matching(r"[a-z]+(-[a-z]+\d*)+", "a region such as us-central1")
    add("--region", type=region, default="us-central1", help="default: %(default)s")
    add("--image", help="a container built from tpuexp's Dockerfile")
    add("--bucket", metavar="URL", help="results go to a dated folder here, unless out= is set")
    add("--tpu", metavar="TYPE", help=", ".join(TPUS))
    add("--machine", metavar="TYPE", help=f"default: one with the GPUs, or {DEFAULT_MACHINE}")
    add("--accelerator", metavar="TYPE", help="a GPU, such as NVIDIA_TESLA_T4")
    add("--accelerators", type=_at_least(1), metavar="N", help="GPUs on each machine")
    add("--custom-job", action="store_true", help="run tpuexp's own sweep, not a tuning job")
    add("--spot", action="store_true", help="use spot (preemptible) machines")
    add("--service-account", metavar="EMAIL", help="the account that the job runs as")
    in_image = "a data folder that the image already contains"
    add("--in-image", type=Path, action="append", default=[], metavar="FOLDER", help=in_image)
    endpoint = matching(r"https?://\S+", "an https:// URL")
    add("--endpoint", type=endpoint, metavar="URL", help="default: the region's public endpoint")
    return parser


def _tony(arguments: list[str]) -> None:
    options = _tony_parser().parse(arguments)
    cluster = tony.TonyOptions(
        workers=options.workers,
        servers=options.ps,
        memory=options.memory,
        cores=options.cores,
        gpus=options.gpus,
        retries=options.retries,
        queue=options.queue,
        python=options.python or ("venv/bin/python" if options.venv else "python3"),
    )
    job = _job(options, has_accelerator=options.gpus > 0)
    xml, file = tony.tony_xml(job, cluster), options.output.expanduser()
    if options.dry_run:
        print(xml)
    elif os.path.lexists(file) and not tony.is_ours(file):
        raise UserError(f"{file} is not tpuexp's, and would be overwritten. Give -o another name.")
    else:
        try:
            atomic.write_text(file, xml)
        except OSError as error:
            raise UserError(f"Cannot write {file}: {error.strerror}.") from error
        with open_terminal(sys.stderr) as terminal:
            terminal.line(f"Wrote {file}. Submit it with:")
    print(tony.submit_command(file, options.jar, options.venv))


def _tony_parser() -> Parser:
    parser = _parser("tony", "Write tony.xml, and print the command that submits it to YARN.")
    add = parser.add_argument
    memory = matching(r"[1-9]\d*[gm]", "a size such as 8g or 512m")
    add("--memory", type=memory, default="8g", help="for each task (default: %(default)s)")
    add("--cores", type=_at_least(1), default=4, metavar="N", help="for each task (default: 4)")
    add("--gpus", type=_at_least(0), default=0, metavar="N", help="for each worker")
    add("--retries", type=_at_least(0), default=2, metavar="N", help="job restarts (default: 2)")
    add("--queue", help="YARN's queue")
    add("--venv", metavar="ZIP", help="a zipped Python environment with tpuexp, sent to each node")
    add("--python", metavar="PATH", help="on the nodes (default: python3, or venv/bin/python)")
    add("--jar", default="tony-cli-all.jar", help="TonY's client (default: %(default)s)")
    add("-o", "--output", type=Path, default="tony.xml", metavar="FILE", help="default: tony.xml")
    return parser


def _parser(service: str, description: str) -> Parser:
    parser = Parser(f"submit {service}", description)
    add_config_arguments(parser)
    add = parser.add_argument
    parser.add_flag("--dry-run", help="print the job without sending or saving it")
    add("--workers", type=_at_least(1), default=1, metavar="N", help="machines, counting the chief")
    add("--ps", type=_at_least(0), default=0, metavar="N", help="parameter servers")
    return parser


def _job(options: argparse.Namespace, *, has_accelerator: bool) -> Submission:
    with _without_credentials() if options.dry_run else nullcontext():
        return Submission.of(
            parse_overrides(options),
            options.config_dir,
            is_sweep=options.multirun,
            has_accelerator=has_accelerator,
        )


@contextmanager
def _without_credentials() -> Iterator[None]:
    """Keep gcsfs from searching for credentials, which it would do to read a table's columns."""
    from fsspec.config import conf

    protocols = ("gs", "gcs")
    if any("token" in conf.get(protocol, {}) for protocol in protocols):
        yield
        return
    os.environ["NO_GCE_CHECK"] = "true"  # or its telemetry asks a metadata server
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    conf.setdefault("gs", {})["token"] = "anon"
    try:
        yield
    except UserError as error:
        if "gs://" in str(error):
            error.args += ("A dry run reads without credentials, unless FSSPEC_GS_TOKEN is set.",)
        raise
    finally:
        del conf["gs"]["token"]


def _at_least(minimum: int) -> Callable[[str], int]:
    check = matching(r"0*[1-9]\d*" if minimum else r"\d+", f"a whole number of at least {minimum}")
    return lambda text: int(check(text))
