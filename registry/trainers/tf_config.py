"""Reads TF_CONFIG, which lists the tasks of a job and says which of them this process is."""

import json
import os
import re
from dataclasses import dataclass

from tpuexp import UserError

_EXAMPLE = (
    """TF_CONFIG='{"cluster": {"worker": ["a:2222", "b:2222"]}, """
    """"task": {"type": "worker", "index": 0}}'"""
)
_JOBS = ("chief", "worker", "ps")


@dataclass(frozen=True)
class TfConfig:
    cluster: dict[str, list[str]]
    """The addresses by job name. If no chief was named, the first worker has become one."""
    task: str
    index: int

    @classmethod
    def from_environment(cls, trainer: str) -> "TfConfig":
        text = os.environ.get("TF_CONFIG")
        if not text:
            raise UserError(f"trainer={trainer} needs TF_CONFIG, such as:", f"  {_EXAMPLE}")
        try:
            config = json.loads(text.replace('"master"', '"chief"'))  # AI Platform's word
            cluster = {job: list(tasks) for job, tasks in config["cluster"].items() if tasks}
            task, index = config["task"]["type"], int(config["task"].get("index", 0))
            addresses = [address for tasks in cluster.values() for address in tasks]
            if not all(re.fullmatch(r"\S+:\d+", address) for address in addresses):
                raise ValueError("an address is not HOST:PORT")
            if not 0 <= index < len(cluster.get(task, ())):
                raise ValueError(f"its cluster has no {task} {index}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"Cannot read TF_CONFIG: {cause}. An example:", f"  {_EXAMPLE}"
            ) from error
        if others := cluster.keys() - _JOBS:
            raise UserError(f"TF_CONFIG has the job {min(others)}. It may have {', '.join(_JOBS)}.")
        if "chief" not in cluster and "worker" in cluster:
            cluster["chief"] = [cluster["worker"].pop(0)]
            if task == "worker":
                task, index = ("worker", index - 1) if index else ("chief", 0)
        if len(cluster.get("chief", ())) != 1:
            raise UserError("TF_CONFIG must have one chief, or else a worker to be it.")
        return cls({job: tasks for job, tasks in cluster.items() if tasks}, task, index)

    def count(self, job: str) -> int:
        return len(self.cluster.get(job, ()))
