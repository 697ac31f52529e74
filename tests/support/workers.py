"""A sweep's worker as a thread of the test's process, where it keeps its compiled models.

It runs the real worker's loop, so it serves any sweep with one worker on the CPU. It cannot show
signals, kills, imports, plugin files or another trainer: leave those to a process.
"""

import pickle
import queue
import threading
import traceback
from functools import cache

from tpuexp.core.context import new_context
from tpuexp.core.processes import Parent
from tpuexp.search.workers import worker
from tpuexp.search.workers.jobs import Died, TrainingJob
from tpuexp.search.workers.process import Worker


class ThreadWorker(Worker):
    """`script(job)` may return messages, which are then sent in place of training that job."""

    def __init__(self, script, environment, log, inbox, early=None):
        self._script, self._inbox = script, inbox
        _connection().deliver = self._deliver

    def send(self, message):
        if isinstance(message, TrainingJob):
            assert message.config["trainer"]["name"] == "auto", "the thread has its devices already"
            if replies := self._script(message):
                for reply in replies:
                    self._deliver(reply)
                return
        _connection().requests.put(pickle.dumps(message))

    def kill_for_timeout(self):
        self._deliver(Died("it timed out"))

    def _deliver(self, message):
        self._inbox.put((self, message))


class _Connection(Parent):
    def __init__(self):
        self.requests, self.deliver = queue.SimpleQueue(), None

    def send(self, message):
        self.deliver(pickle.loads(pickle.dumps(message)))

    def receive(self):
        return pickle.loads(self.requests.get())


@cache
def _connection():
    connection = _Connection()
    worker.parent = lambda: connection
    threading.Thread(target=_serve, args=(connection,), daemon=True).start()
    return connection


def _serve(connection):
    with new_context() as context:
        context.listeners.clear()  # the pool decides which of a worker's events are shown
        try:
            worker.JobRunner().serve()
        except BaseException:
            _connection.cache_clear()
            connection.send(Died("its thread raised", traceback.format_exc()))
