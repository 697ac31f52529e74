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
class Order:
    """One job. submitit writes it to disk, so it holds no password."""

    work: bytes
    """A pickled function, which is loaded only in the job's own process."""
    directory: Path
    needs: Mapping[Path, str]
    """The paths that the job must see, each with what to do if it cannot."""
    environment: Mapping[str, str]
    control: Path | None = None
    """A file that says RUN, SAVE or QUIT. Schedulers differ in how they signal; files do not."""
    log: Path | None = None

    @classmethod
    def of(cls, work: Callable[[], Any], cached: Iterable[Path]) -> "Order":
        """`work`, with this process's working directory and cache."""
        here = Path.cwd()
        shared = "Start tpuexp in a folder that every machine shares, with its plugins."
        needs = {path: shared for path in (here, here / "plugins") if path.is_dir()}
        cache = f"Set {VARIABLE} to a folder that every machine shares, or to a gs:// URL."
        needs |= {path: cache for path in cached if not is_url(path)}
        return cls(pickle.dumps(work), here, needs, {VARIABLE: str(cache_root())})

    def command(self) -> str:
        try:
            return self.control.read_text() if self.control else RUN
        except FileNotFoundError:  # the sweep is over, and has tidied up
            return QUIT
        except OSError:  # a network file system, while the file is replaced
            return RUN


@dataclass(frozen=True)
class Report:
    """How a job ended."""

    state: Literal["done", "refused", "stopped", "lost"]
    lines: tuple[str, ...] = ()
    """The user's mistake, or why the job did not finish."""
    value: Any = field(default=None, repr=False)


def thread_limits(cores: float) -> dict[str, str]:
    """For a job that shares its machine, where nothing else confines it to its cores."""
    names = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS")
    return {name: os.environ.get(name, str(max(int(cores), 1))) for name in names}


def carry_out(
    order: Order, secrets: Mapping[str, str], is_signalled: Callable[[], bool] = lambda: False
) -> Report:
    host = socket.gethostname()
    for path, advice in order.needs.items():
        if not path.exists():
            return Report("refused", (f"A job on {host} cannot see {path}.", advice))
    if order.command() != RUN:
        return Report("stopped", ("it was not needed any more",))
    env = {**order.environment, **secrets}
    child = spawn(__name__, order.work, env, cwd=order.directory, log=order.log)
    # The reply is read meanwhile, since the child cannot end while its pipe is full.
    with ThreadPoolExecutor(1) as reader, child:
        replies = reader.submit(lambda: list(child.messages()))
        _watch(child.process, order, is_signalled)
        last_line = child.log_tail().strip().splitlines()[-1:]
    match replies.result():
        case [Report() as report]:
            return report
        case [UserError() as error]:
            return Report("refused", (*map(str, error.args), f"That was on {host}."))
    reason = f"its process on {host} ended with code {child.process.returncode}"
    return Report("lost", (reason, *last_line))


def _watch(
    process: subprocess.Popen[bytes], order: Order, is_signalled: Callable[[], bool]
) -> None:
    is_saving = False
    while (command := order.command()) != QUIT:
        if (command == SAVE or is_signalled()) and not is_saving:
            is_saving = True
            process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            return


def main(work: bytes) -> Report:
    # Slurm warns every process of a job that its time is nearly up. Only our parent should act.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    set_environment()
    try:
        with interrupts.raising():
            return Report("done", value=pickle.loads(work)())
    except KeyboardInterrupt:
        return Report("stopped", ("it was preempted, cancelled or out of time",))
