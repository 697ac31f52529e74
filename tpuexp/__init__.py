"""The public API: all that a script, a plugin or the built-in registry may use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuexp.catalog.callback import Callback, TrainingRun
    from tpuexp.catalog.feature import (
        Features,
        GeneratedFeature,
        InputFeature,
        Mismatch,
        OutputFeature,
        UnusableValue,
    )
    from tpuexp.catalog.fields import Location, Names
    from tpuexp.catalog.learner import Learner, TrainingData
    from tpuexp.catalog.lookup import feature_type, register
    from tpuexp.catalog.loss import Loss, Metric, Scorer
    from tpuexp.catalog.model import Graph, Memory, Model
    from tpuexp.catalog.optimizer import Optimizer, StepHParams
    from tpuexp.catalog.probe import Probe, Snapshot
    from tpuexp.catalog.problem import Example, Part, Problem, Rows, Source
    from tpuexp.catalog.trainer import Hardware, HostGroup, Trainer
    from tpuexp.config.features import declare_feature
    from tpuexp.core.errors import ConfigError, UserError, split_password
    from tpuexp.core.events import Task, notify
    from tpuexp.core.extras import install_command
    from tpuexp.core.processes import spawn
    from tpuexp.data.archives import open_location
    from tpuexp.data.cache import cached, path_or_url
    from tpuexp.data.downloads import download
    from tpuexp.data.query_results import cached_query
    from tpuexp.data.records import read_tfrecord
    from tpuexp.scripting.results import Run, Sweep, Trial
    from tpuexp.scripting.starting import load, run, sweep

__all__ = [
    "Callback",
    "ConfigError",
    "Example",
    "Features",
    "GeneratedFeature",
    "Graph",
    "Hardware",
    "HostGroup",
    "InputFeature",
    "Learner",
    "Location",
    "Loss",
    "Memory",
    "Metric",
    "Mismatch",
    "Model",
    "Names",
    "Optimizer",
    "OutputFeature",
    "Part",
    "Probe",
    "Problem",
    "Rows",
    "Run",
    "Scorer",
    "Snapshot",
    "Source",
    "StepHParams",
    "Sweep",
    "Task",
    "Trainer",
    "TrainingData",
    "TrainingRun",
    "Trial",
    "UnusableValue",
    "UserError",
    "cached",
    "cached_query",
    "declare_feature",
    "download",
    "feature_type",
    "install_command",
    "load",
    "notify",
    "open_location",
    "path_or_url",
    "read_tfrecord",
    "register",
    "run",
    "spawn",
    "split_password",
    "sweep",
]

# Lightest first: a name is taken from the first module that has it.
_MODULES = (
    "core.errors",
    "core.events",
    "core.extras",
    "core.processes",
    "catalog.fields",
    "catalog.loss",
    "catalog.feature",
    "catalog.model",
    "catalog.callback",
    "catalog.learner",
    "catalog.optimizer",
    "catalog.probe",
    "catalog.problem",
    "catalog.trainer",
    "catalog.lookup",
    "config.features",
    "data.cache",
    "data.archives",
    "data.downloads",
    "data.query_results",
    "data.records",
    "scripting.results",
    "scripting.starting",
)


def __getattr__(name: str) -> Any:
    # Lazy, because every Hydra app in the environment imports this package through our sweeper.
    if name in __all__:
        for module in _MODULES:
            members = vars(import_module(f"{__name__}.{module}"))
            if name in members:
                return members[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
