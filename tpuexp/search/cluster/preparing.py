"""Writes a source's parts on a cluster. The process that asked for them commits the whole."""

import socket
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.config.features import open_source
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task
from tpuexp.data.cache import CacheEntry
from tpuexp.data.prepare import shards_key
from tpuexp.data.shards import shards_entry
from tpuexp.search.cluster.job_pool import POLL_SECONDS, JobPool, Start
from tpuexp.search.cluster.messages import Order


def write_parts_on(
    start: Start, room: int, experiment: Experiment, entry: CacheEntry, parts: Sequence[int]
) -> None:
    # A share a job and not a part a job, since each job opens the source anew.
    jobs = min(room, len(parts))
    write = partial(_write, experiment.to_config(), entry.key)
    orders = [Order.of(partial(write, parts[n::jobs]), [entry.folder]) for n in range(jobs)]
    fleet, earlier = JobPool(start, orders, {}), entry.count_receipts()
    with Task(f"Preparing in {jobs} job{'s' * (jobs > 1)}", len(parts), "parts") as task:
        try:
            fleet.launch(range(jobs))
            while fleet.running:
                time.sleep(POLL_SECONDS)
                fleet.look()
                if new := entry.count_receipts() - earlier - task.done:
                    task.advance(new)
                    fleet.note_progress()
        finally:
            fleet.cancel()
            fleet.wait(5)


def _write(config: Mapping[str, Any], key: str, parts: Sequence[int]) -> None:
    from tpuexp.data.writing import write_parts

    experiment = Experiment.from_config(config)
    source = experiment.adapted(open_source(experiment.problem))
    if shards_key(experiment.problem, source) != key:
        raise UserError(
            f"{source.description} is not the same on {socket.gethostname()} as where you started.",
            "Keep the data in a folder that every machine shares, and leave it unchanged.",
        )
    write_parts(shards_entry(key), source, parts)
