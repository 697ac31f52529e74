"""A job for TonY, which runs TensorFlow on Hadoop YARN: its `tony.xml` and its submit command."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tpuexp.cloud.submission import Job
from tpuexp.core.errors import UserError, some
from tpuexp.core.events import notify

_MARK = "Written by tpuexp submit tony"


@dataclass(frozen=True, kw_only=True)
class Cluster:
    workers: int
    servers: int
    memory: str
    cores: int
    gpus: int
    retries: int
    queue: str | None
    python: str


def tony_xml(job: Job, cluster: Cluster) -> str:
    job.check_cluster(cluster.workers, cluster.servers)
    name = job.dated_name()
    properties: dict[str, object] = {
        "application.name": f"tpuexp {name}",
        "application.framework": "tensorflow",
        "yarn.queue": cluster.queue,
        "am.retry-count": cluster.retries,
        "containers.command": _task_command(job, cluster.python, name),
        "worker.gpus": cluster.gpus or None,
    }
    for role, count in (("worker", cluster.workers), ("ps", cluster.servers)):
        properties[f"{role}.instances"] = count
        if count:
            properties |= {f"{role}.memory": cluster.memory, f"{role}.vcores": cluster.cores}
    root = ElementTree.Element("configuration")
    root.append(ElementTree.Comment(_MARK))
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
    return file.is_file() and _MARK.encode() in file.read_bytes()


def submit_command(file: Path, jar: str, venv: str | None) -> str:
    classpath = '"$(hadoop classpath --glob)":' + shlex.quote(jar)
    options = [f"--conf_file={file}", *([f"--python_venv={venv}"] if venv else [])]
    return f"java -cp {classpath} com.linkedin.tony.cli.ClusterSubmitter {shlex.join(options)}"


def _task_command(job: Job, python: str, name: str) -> str:
    # Always named: a task's own folder is deleted when it ends, and a retry must resume.
    out = job.out or str(Path("outputs", name).absolute())
    paths = [path for _, path in job.local_paths()] + [out] * ("://" not in out)
    if paths:
        notify(f"Every node must see {some(paths, 3)}, at the same path.", warning=True)
    arguments = job.arguments({"out": out}, with_search=bool(job.plans))
    # TonY hands this to bash. Hadoop fills in ${name} before that, unless quotes split it.
    return shlex.join([python, "-m", "tpuexp", *arguments]).replace("${", "$''{")
