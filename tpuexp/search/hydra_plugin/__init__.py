"""The Hydra sweeper, installed in the `hydra_plugins` namespace because Hydra looks only there.

Every Hydra app in the environment imports this module, so it must stay light.
"""

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class OptunaSweeper(Sweeper):
    """Calls the task function once. `api.sweep` passes one that runs all the planned studies."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._run_studies, self._config = task_function, config

    def sweep(self, arguments: list[str]) -> object:
        return self._run_studies(self._config)
