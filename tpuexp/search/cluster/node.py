"""What runs on a node of the cluster: an order, in a process of its own.

Ray reuses its processes, and with them would stay another sweep's plugins and working directory.
"""

import pickle
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tpuexp.core import interrupts
from tpuexp.core.errors import UserError
from tpuexp.core.processes import spawn
from tpuexp.search.cluster.messages import QUIT, RUN, SAVE, Order, Report
from tpuexp.training.runtime import set_environment

_POLL_SECONDS = 0.25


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
            process.wait(_POLL_SECONDS)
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
