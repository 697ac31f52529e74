"""One job of a cluster: what it is given, how it runs on its node, and what it returns.

The work runs in a process of its own, because Ray reuses its processes, and another sweep's
plugins and working directory would stay with them.
"""

import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tpuexp.core import interrupts
from tpuexp.core.errors import UserError
from tpuexp.core.processes import spawn
from tpuexp.data.cache import VARIABLE, cache_root, is_url
from tpuexp.training.runtime import set_environment

RUN, SAVE, QUIT = "run", "save", "quit"
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class JobSpec:
    """What one job is to do. submitit writes this to disk, so it holds no password."""

    work: bytes
    """A pickled function, which is loaded only in the job's own process."""
    directory: Path
    required_paths: Mapping[Path, str]
    """The paths that the job must see, each with advice for the user in case it cannot."""
    environment: Mapping[str, str]
    control: Path | None = None
    """A file that holds RUN, SAVE or QUIT. It works alike on every scheduler, unlike signals."""
    log: Path | None = None

    @classmethod
    def of(cls, work: Callable[[], object], cached: Iterable[Path]) -> "JobSpec":
        """Describe a job that runs `work` with this process's working directory and cache."""
        here = Path.cwd()
        shared = "Start tpuexp in a folder that every machine shares, with its plugins."
        required_paths = {path: shared for path in (here, here / "plugins") if path.is_dir()}
        cache = f"Set {VARIABLE} to a folder that every machine shares, or to a gs:// URL."
        required_paths |= {path: cache for path in cached if not is_url(path)}
        return cls(pickle.dumps(work), here, required_paths, {VARIABLE: str(cache_root())})

    def command(self) -> str:
        try:
            return self.control.read_text() if self.control else RUN
        except FileNotFoundError:  # the sweep has ended and deleted the file
            return QUIT
        except OSError:  # a network file system can fail while the file is being replaced
            return RUN


@dataclass(frozen=True)
class JobResult:
    """How a job ended."""

    state: Literal["done", "refused", "stopped", "lost"]
    lines: tuple[str, ...] = ()
    """The lines of a `UserError`, or the reason that the job did not finish."""
    value: Any = field(default=None, repr=False)


def thread_limits(cores: float) -> dict[str, str]:
    """Return variables that keep a job to its share of a machine that does not enforce it."""
    names = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")
    return {name: os.environ.get(name, str(max(int(cores), 1))) for name in names}


def run_job(
    spec: JobSpec, secrets: Mapping[str, str], is_signalled: Callable[[], bool] = lambda: False
) -> JobResult:
    """Run the job on this node, in a child process."""
    host = socket.gethostname()
    for path, advice in spec.required_paths.items():
        if not path.exists():
            return JobResult("refused", (f"A job on {host} cannot see {path}.", advice))
    if spec.command() != RUN:
        return JobResult("stopped", ("it was not needed any more",))
    env = {**spec.environment, **secrets}
    child = spawn(__name__, spec.work, env, cwd=spec.directory, log=spec.log)
    # The reply is read meanwhile, since the child cannot end while its pipe is full.
    with ThreadPoolExecutor(1) as reader, child:
        replies = reader.submit(lambda: list(child.messages()))
        _watch(child.process, spec, is_signalled)
        last_line = child.log_tail().strip().splitlines()[-1:]
    match replies.result():
        case [JobResult() as result]:
            return result
        case [UserError() as error]:
            return JobResult("refused", (*map(str, error.args), f"That was on {host}."))
    reason = f"its process on {host} ended with code {child.process.returncode}"
    return JobResult("lost", (reason, *last_line))


def _watch(
    process: subprocess.Popen[bytes], spec: JobSpec, is_signalled: Callable[[], bool]
) -> None:
    """Wait for the process to end, passing on requests to save. Return at once on QUIT."""
    is_saving = False
    while (command := spec.command()) != QUIT:
        if (command == SAVE or is_signalled()) and not is_saving:
            is_saving = True
            process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            return


def main(work: bytes) -> JobResult:
    # Slurm warns every process of a job that its time is nearly up. Only our parent should act.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    set_environment()
    try:
        with interrupts.raising():
            return JobResult("done", value=pickle.loads(work)())
    except KeyboardInterrupt:
        return JobResult("stopped", ("it was preempted, cancelled or out of time",))
