"""Which distributions are installed, read from their metadata. None is imported."""

import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


class Installed:
    def __init__(self, folders: Sequence[str] | None = None) -> None:
        found = metadata.distributions(path=list(folders)) if folders else metadata.distributions()
        self._by_name: dict[str, metadata.Distribution] = {}
        for distribution in found:
            self._by_name.setdefault(_normal(distribution.name or ""), distribution)

    def version(self, name: str) -> str | None:
        distribution = self._by_name.get(_normal(name))
        return distribution.version if distribution else None

    def lacks_file(self, name: str, file: str) -> bool:
        return not Path(str(self._by_name[name].locate_file(file))).exists()

    def extras(self, name: str) -> list[str]:
        own = self._by_name.get(name)
        return own.metadata.get_all("Provides-Extra", []) if own else []

    def requirements(self, name: str, extra: str = "") -> list[Requirement]:
        """Of the distribution itself, or those that an extra adds."""
        own = self._by_name.get(name)
        every = map(Requirement, own.requires or []) if own else ()
        return [r for r in every if _applies(r, extra) and not (extra and _applies(r, ""))]

    def unmet(self, requirements: Sequence[Requirement]) -> list[Requirement]:
        return [requirement for requirement in requirements if not self._meets(requirement)]

    def is_at_odds(self, name: str, dependency: str) -> bool:
        """Whether it, or anything that it uses, needs another version of the dependency."""
        pending, seen = [name], {name}
        while pending:
            needs = self.requirements(pending.pop())
            if self.unmet([need for need in needs if _normal(need.name) == dependency]):
                return True
            pending += (new := {_normal(need.name) for need in needs} - seen)
            seen |= new
        return False

    def has_jax_for_tpu(self) -> bool:
        """JAX works with the one libtpu that it names."""
        needs = [need for need in self.requirements("jax", "tpu") if need.name == "libtpu"]
        return bool(needs) and not self.unmet(needs)

    def _meets(self, requirement: Requirement) -> bool:
        version = self.version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            return False
        name = _normal(requirement.name)
        return not any(self.unmet(self.requirements(name, e)) for e in requirement.extras)


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
