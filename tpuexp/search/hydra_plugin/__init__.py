"""The Hydra sweeper, installed in the `hydra_plugins` namespace because Hydra looks only there.

Every Hydra app in the environment imports this module, so it must stay light.
"""

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class OptunaSweeper(Sweeper):
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._loader = hydra_context.config_loader
        self._hydra_overrides = list(config.hydra.overrides.hydra)

    def sweep(self, arguments: list[str]) -> object:
        from tpuexp.config.overrides import Overrides
        from tpuexp.search.plan import plan_studies

        plans = plan_studies(self._loader, Overrides.parse([*self._hydra_overrides, *arguments]))

        from tpuexp.search.sweep import run_sweep  # Optuna loads once the config has passed

        return run_sweep(plans)
