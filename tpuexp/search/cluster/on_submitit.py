"""Runs jobs through submitit, either on Slurm or as processes on this machine."""

import os
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import submitit

from tpuexp.config.launcher import Launcher
from tpuexp.core.errors import UserError, first_line
from tpuexp.search.cluster.jobs import JobResult, JobSpec, run_job, thread_limits

# submitit takes these keys as they are. All others need the executor's name as a prefix.
_COMMON_KEYS = (
    *("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task"),
    *("gpus_per_node", "tasks_per_node", "stderr_to_stdout"),
)


class SubmititJob:
    def __init__(self, job: "submitit.Job[JobResult]") -> None:
        self._job = job

    def result(self) -> JobResult | None:
        job = self._job
        if not job.done():
            return None
        if not job.paths.result_pickle.exists():
            lines = (job.stderr() or "").strip().splitlines()[-1:]
            return JobResult(
                "lost", (f"job {job.job_id} ended as {job.state}, with no result", *lines)
            )
        try:
            result: JobResult = job.result()
        except submitit.core.utils.UncompletedJobError:
            return JobResult("lost", (f"job {job.job_id} failed; see {job.paths.stderr}",))
        return result

    def cancel(self) -> None:
        self._job.cancel(check=False)


class SubmititCluster:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if launcher.kind == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
            raise UserError(
                f"{launcher} needs Slurm's sbatch and srun, which this machine lacks.",
                "Run it on a login node, or try it here with hydra/launcher=submitit_local.",
            )

    def start(self, specs: Sequence[JobSpec], secrets: Mapping[str, str]) -> list[SubmititJob]:
        if not self._launcher.is_remote and (cores := self._launcher.settings["cpus_per_task"]):
            limits = thread_limits(cores)
            specs = [replace(spec, environment={**spec.environment, **limits}) for spec in specs]
        assert specs[0].control
        try:
            executor = self._executor(specs[0].control.parent)
            with _job_environment(secrets):
                return [SubmititJob(job) for job in executor.map_array(_run_job, specs)]
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{self._launcher} could not submit its jobs: {first_line(error)}",
                "Check the hydra.launcher keys; `--cfg hydra -p hydra.launcher` shows them.",
            ) from error

    def shard_writer(self) -> None:
        return None

    def _executor(self, folder: Path) -> submitit.AutoExecutor:
        kind, settings = self._launcher.kind, dict(self._launcher.settings)
        settings.pop("max_num_timeout", None)  # `JobPool` restarts jobs itself
        chosen = settings.pop("submitit_folder")
        executor = submitit.AutoExecutor(chosen or folder / "%j", cluster=kind)
        executor.update_parameters(
            **{k if k in _COMMON_KEYS else f"{kind}_{k}": v for k, v in settings.items()}
        )
        return executor


@contextmanager
def _job_environment(secrets: Mapping[str, str]) -> Iterator[None]:
    """Give the jobs `secrets`, and keep the terminal's Ctrl-C from them.

    On Ctrl-C submitit's local executor kills a job within a second, before its trial is saved.
    """
    earlier = {name: os.environ.get(name) for name in secrets}
    os.environ.update(secrets)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_job(spec: JobSpec) -> JobResult:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR2):  # preempted, and nearly out of time
        signal.signal(number, lambda number, frame: received.append(number))
    return run_job(spec, {}, lambda: bool(received))
