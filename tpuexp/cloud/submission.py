"""Turns an experiment into arguments that repeat it on a machine without the user's files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from tpuexp.catalog.plugins import plugin_conf_folders
from tpuexp.config.composition import Composition, compose_run, without_data_passwords
from tpuexp.config.hydra_app import conf_folders, create_hydra
from tpuexp.config.keys import location_of
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.sources import declared_features, resolve_auto
from tpuexp.runs.identity import locations, plugins_of
from tpuexp.search.plan import StudyPlan, plan_studies
from tpuexp.search.space import Choices

_CLUSTER_TRAINERS = ("multi_worker", "parameter_server")


@dataclass(frozen=True)
class Submission:
    """A run or a sweep that is to be sent to another machine."""

    compositions: Sequence[Composition]
    plans: Sequence[StudyPlan]
    """Empty, unless it is a sweep."""
    overrides: Overrides
    has_own_files: bool
    """Whether the config uses the user's files, and so must be sent in full."""

    @classmethod
    def of(
        cls,
        overrides: Overrides,
        config_dirs: Sequence[Path],
        *,
        is_sweep: bool,
        has_accelerator: bool,
    ) -> "Submission":
        loader = create_hydra(config_dirs).config_loader
        if is_sweep:
            plans = plan_studies(loader, overrides, has_accelerator=has_accelerator)
            compositions = [plan.composition for plan in plans]
        else:
            plans, compositions = [], [resolve_auto(compose_run(loader, overrides))]
        # An experiment file from elsewhere is stored under a name that starts with _.
        has_own_files = len(conf_folders(config_dirs)) > 1 + len(plugin_conf_folders()) or any(
            str(composition.choices["experiment"]).startswith("_") for composition in compositions
        )
        if launcher := compositions[0].launcher:
            raise UserError(f"A submitted job cannot use {launcher}. Set hydra/launcher=basic.")
        if has_own_files and len(plans) > 1:
            raise UserError(
                "A list of entries cannot be submitted with an experiment file or a conf folder.",
                "Submit each entry as a job of its own.",
            )
        for experiment in (composition.experiment for composition in compositions):
            for plugin in plugins_of(experiment, declared_features(experiment.problem)):
                needed = f"the {plugin['kind']} {plugin['name']}, {plugin['origin']}"
                notify(f"The job needs {needed}. Install it where the job runs.", warning=True)
        return cls(compositions, plans, overrides, has_own_files)

    @property
    def trainer(self) -> str:
        return self.compositions[0].experiment.trainer.name

    @property
    def out(self) -> str | None:
        return self.compositions[0].out

    def dated_name(self) -> str:
        experiment = self.compositions[0].experiment
        name = f"{experiment.problem.name}_{experiment.model.name}"
        suffix = "_sweep" if self.plans else ""
        return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}{suffix}"

    def local_paths(self) -> Iterator[tuple[str, str]]:
        """Yield each key whose value is a path on a local disk, with that path."""
        named = [pair for c in self.compositions for pair in locations(c.experiment).items()]
        for plan in self.plans:
            hints = plan.experiment.key_hints()
            named.append(("search.start_from", plan.search.start_from or ""))
            for parameter in plan.space.parameters:
                mark = location_of(hints.get(parameter.key))
                if mark and isinstance(parameter.domain, Choices):
                    paths = (v for v in parameter.domain.values if v not in mark.keywords)
                    named += [(parameter.key, path) for path in paths]
        for key, location in dict.fromkeys(named):
            if location and "://" not in (path := location.removeprefix("file://")):
                yield key, path

    def arguments(self, changes: Mapping[str, object], *, with_search: bool) -> list[str]:
        """Return the job's arguments. Without the search they train one trial, given its values."""
        typed = self.overrides.typed
        swept = {key for plan in self.plans for key in plan.space.keys} | {*self.overrides.sweeps}
        # The job starts in another working directory.
        absolute = {k: p for k, p in self.local_paths() if k not in swept}
        if len(self.plans) > 1:
            absolute = {key: path for key, path in absolute.items() if key in typed}
        if self.has_own_files:
            kept = [f"--experiment-json={self._as_json(with_search)}"]
        else:
            kept = [
                argument
                for key, argument in typed.items()
                if key not in {*absolute, *changes}
                and (with_search or (key.partition(".")[0] != "search" and key not in swept))
            ]
        kept += [f"{key}={format_value(value)}" for key, value in {**absolute, **changes}.items()]
        return [*kept, "-m"] if with_search else kept

    def check_cluster(self, workers: int, servers: int) -> None:
        """Refuse a trainer that would not use these tasks, or would miss some."""
        if self.plans and (workers > 1 or servers):
            raise UserError(
                "A sweep's trials are not spread over tasks. Leave out --workers and --ps.",
                "search.workers sets how many trials run at once.",
            )
        if servers and self.trainer != "parameter_server":
            raise UserError("--ps needs trainer=parameter_server.")
        if self.trainer == "parameter_server" and (workers < 2 or not servers):
            raise UserError(
                "trainer=parameter_server needs --ps 1 and --workers 2, or more.",
                "The first worker coordinates the others.",
            )
        if workers > 1 and self.trainer not in _CLUSTER_TRAINERS:
            raise UserError(
                f"With trainer={self.trainer}, each of {workers} workers would train alone.",
                "Add trainer=multi_worker or trainer=parameter_server, or give --workers 1.",
            )

    def _as_json(self, with_search: bool) -> str:
        # Unresolved, so that a value that refers to a swept key follows it.
        values = without_data_passwords(self.compositions[0].unresolved)
        config = {key: value for key, value in values.items() if key != "out"}
        config["hparams"] = {**config["hparams"], "name": "default"}  # this set adds no values
        config["search"] = self.plans[0].to_config()["search"] if with_search else None
        return json.dumps(config, separators=(",", ":"))
