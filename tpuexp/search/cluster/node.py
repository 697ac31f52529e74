"""What runs on a node of the cluster: an order, in a process of its own.

Ray reuses its processes, and with them would stay another sweep's plugins and working directory.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO

from tpuexp.core import interrupts
from tpuexp.core.errors import UserError, disk_full, without_passwords
from tpuexp.search.cluster.messages import QUIT, RUN, SAVE, Order, Report
from tpuexp.training.runtime import set_environment

_POLL_SECONDS = 0.25
_LOG_TAIL_BYTES = 2000


def carry_out(
    order: Order, secrets: Mapping[str, str], is_signalled: Callable[[], bool] = lambda: False
) -> Report:
    host = socket.gethostname()
    for path, advice in order.needs.items():
        if not path.exists():
            return Report("refused", (f"A job on {host} cannot see {path}.", advice))
    if order.command() != RUN:
        return Report("stopped", ("it was not needed any more",))
    with (
        order.log.open("a+b") if order.log else tempfile.TemporaryFile() as log,
        tempfile.TemporaryFile() as work,
        tempfile.TemporaryFile() as answer,
    ):
        work.write(order.work)
        work.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=work,
            stdout=answer,
            stderr=log,
            cwd=order.directory,
            env={**os.environ, **order.environment, **secrets},
        )
        try:
            _watch(process, order, is_signalled)
        finally:
            process.kill()
            process.wait()
        answer.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            report: Report = pickle.load(answer)
            return report
        reason = f"its process on {host} ended with code {process.returncode}"
        return Report("lost", (reason, *_last_line(log)))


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


def _last_line(log: IO[bytes]) -> list[str]:
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
    return without_passwords(log.read().decode(errors="replace")).strip().splitlines()[-1:]


def _work() -> Report:
    try:
        with interrupts.raising():
            return Report("done", value=pickle.load(sys.stdin.buffer)())
    except KeyboardInterrupt:
        return Report("stopped", ("it was preempted, cancelled or out of time",))
    except Exception as error:
        mistake = error if isinstance(error, UserError) else disk_full(error)
        if mistake is None:
            raise
        return Report("refused", (*map(str, mistake.args), f"That was on {socket.gethostname()}."))


def main() -> None:
    interrupts.die_with_parent()
    # Slurm warns every process of a job that its time is nearly up. Only our parent should act.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    set_environment()
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever a library prints goes to the log
        pickle.dump(_work(), answer)


if __name__ == "__main__":
    main()
