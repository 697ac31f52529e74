"""Whether a command may resume the sweep that its `out` holds."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.config.search import Search
from tpuexp.config.validation import validate
from tpuexp.runs.identity import check_plugins, identity
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.plan import StudyPlan
from tpuexp.search.space import space_entries

# Budgets, workers and what is done with the best may change; these may not.
_DEFINING = ("metric", "constraints", "sampler", "pruner", "start_from")


def check_same_sweep(folder: SweepFolder, plan: StudyPlan, digests: Mapping[str, str]) -> None:
    if folder.has_config:
        manifest = folder.manifest
        check_plugins(manifest["plugins"], folder.path)
        stored = _identity(folder.read_config(), manifest["contents"])
        folder.refuse_differences(stored, _identity(plan.to_config(), digests))


def _identity(config: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    # Validated again, so that a key added since it was stored counts at its default.
    search = validate(Search, config["search"], "search")
    return {
        **identity(Experiment.from_config(config), digests),
        **space_entries(search.space),
        **{f"search.{key}": asdict(search)[key] for key in _DEFINING},
        "search.storage": "a database" if search.storage else "study.db",
    }
