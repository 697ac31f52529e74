"""Writes a source's parts on a cluster. The process that asked for them commits the whole."""

import time
from collections.abc import Sequence
from functools import partial

from tpuexp.config.experiment import Experiment
from tpuexp.core.events import Task
from tpuexp.data.cache import CacheEntry
from tpuexp.search.cluster.job_pool import POLL_SECONDS, JobPool, Start
from tpuexp.search.cluster.messages import Order


def write_parts_on(
    start: Start, room: int, experiment: Experiment, entry: CacheEntry, parts: Sequence[int]
) -> None:
    from tpuexp.data.writing import write_parts  # it loads Arrow

    # A share a job and not a part a job, since each job opens the source anew.
    jobs = min(room, len(parts))
    write = partial(write_parts, experiment.to_config(), entry.key)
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
