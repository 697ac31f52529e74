"""Writes `tony.xml` and the submit command for TonY, which runs TensorFlow on Hadoop YARN."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tpuexp.cloud.submission import Submission
from tpuexp.core.errors import UserError, some
from tpuexp.core.events import notify

_MARKER = "Written by tpuexp submit tony"


@dataclass(frozen=True, kw_only=True)
class TonyOptions:
    workers: int
    servers: int
    memory: str
    cores: int
    gpus: int
    retries: int
    queue: str | None
    python: str


def tony_xml(job: Submission, options: TonyOptions) -> str:
    job.check_cluster(options.workers, options.servers)
    name = job.dated_name()
    properties: dict[str, object] = {
        "application.name": f"tpuexp {name}",
        "application.framework": "tensorflow",
        "yarn.queue": options.queue,
        "am.retry-count": options.retries,
        "containers.command": _task_command(job, options.python, name),
        "worker.gpus": options.gpus or None,
    }
    for role, count in (("worker", options.workers), ("ps", options.servers)):
        properties[f"{role}.instances"] = count
        if count:
            properties |= {f"{role}.memory": options.memory, f"{role}.vcores": options.cores}
    root = ElementTree.Element("configuration")
    root.append(ElementTree.Comment(_MARKER))
    for key, value in sorted(properties.items()):
        if value is not None:
            if not str(value).isprintable():
                raise UserError(f"tony.{key} would hold a control character, which XML cannot.")
            element = ElementTree.SubElement(root, "property")
            ElementTree.SubElement(element, "name").text = f"tony.{key}"
            ElementTree.SubElement(element, "value").text = str(value)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def is_ours(file: Path) -> bool:
    """Return whether tpuexp wrote this file, and so may overwrite it."""
    return file.is_file() and _MARKER.encode() in file.read_bytes()


def submit_command(file: Path, jar: str, venv: str | None) -> str:
    classpath = '"$(hadoop classpath --glob)":' + shlex.quote(jar)
    options = [f"--conf_file={file}"]
    if venv:
        options.append(f"--python_venv={venv}")
    return f"java -cp {classpath} com.linkedin.tony.cli.ClusterSubmitter {shlex.join(options)}"


def _task_command(job: Submission, python: str, name: str) -> str:
    # Always set out, because a task's own folder is deleted when it ends and a retry must resume.
    out = job.out or str(Path("outputs", name).absolute())
    paths = [path for _, path in job.local_paths()]
    if "://" not in out:
        paths.append(out)
    if paths:
        notify(f"Every node must see {some(paths, 3)}, at the same path.", warning=True)
    arguments = job.arguments({"out": out}, with_search=bool(job.plans))
    # TonY hands this to bash. Hadoop fills in ${name} before that, unless quotes split it.
    return shlex.join([python, "-m", "tpuexp", *arguments]).replace("${", "$''{")
