"""Starts a sweep's first worker at once, so that it loads TensorFlow while the data is prepared."""

from collections.abc import Mapping

from tpuexp.config.experiment import Experiment
from tpuexp.core.processes import Child, spawn

WORKER_MODULE = "tpuexp.search.workers.worker"


class EarlyWorker:
    """It opens no device before its first job, and has no log in the sweep's folder."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._environment: Mapping[str, str] = {}

    def start(self, experiment: Experiment, environment: Mapping[str, str]) -> None:
        if self._child is None:
            self._environment = environment
            self._child = spawn(WORKER_MODULE, experiment.to_config(), environment)

    def take(self, environment: Mapping[str, str]) -> Child | None:
        """Hand the process over, if it has been started with these variables."""
        if environment != self._environment:
            return None
        child, self._child = self._child, None
        return child

    def close(self) -> None:
        if child := self.take(self._environment):
            child.close()
