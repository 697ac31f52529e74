"""Whether a command may resume the sweep that its `out` holds."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import location_of
from tpuexp.config.search import Search
from tpuexp.config.validation import validate
from tpuexp.runs.identity import check_plugins, content_digests, describe_file, identity
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.search.plan import StudyPlan
from tpuexp.search.space import Choices, space_entries

# Budgets, workers and what is done with the best may change; these may not.
_DEFINING = ("metric", "constraints", "sampler", "pruner")


def sweep_contents(plan: StudyPlan, data_digest: str) -> dict[str, str]:
    """Digests of the data, and of each file that the model reads in any trial."""
    digests = content_digests(plan.experiment, data_digest)
    hints = plan.experiment.key_hints()
    for parameter in plan.space.parameters:
        if location_of(hints.get(parameter.key)) and isinstance(parameter.domain, Choices):
            for value in filter(None, parameter.domain.values):
                if Path(value).is_file():
                    digests[f"{parameter.key}={value}"] = describe_file(Path(value))
    return digests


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
