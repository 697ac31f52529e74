"""Reads which packages are installed from their metadata, without importing any."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


class Installed:
    def __init__(self, folders: Sequence[str] | None = None) -> None:
        found = metadata.distributions(path=list(folders)) if folders else metadata.distributions()
        self._by_name: dict[str, metadata.Distribution] = {}
        for distribution in found:
            self._by_name.setdefault(canonicalize_name(distribution.name or ""), distribution)

    def version(self, name: str) -> str | None:
        distribution = self._by_name.get(canonicalize_name(name))
        return distribution.version if distribution else None

    def lacks_file(self, name: str, file: str) -> bool:
        return not Path(str(self._by_name[name].locate_file(file))).exists()

    def extras(self, name: str) -> list[str]:
        own = self._by_name.get(name)
        return own.metadata.get_all("Provides-Extra", []) if own else []

    def requirements(self, name: str, extra: str = "") -> list[Requirement]:
        """Return the package's own requirements, or only those that `extra` adds."""
        own = self._by_name.get(name)
        listed = [Requirement(line) for line in own.requires or []] if own else []
        if extra:
            return [need for need in listed if _applies(need, extra) and not _applies(need, "")]
        return [need for need in listed if _applies(need, "")]

    def libtpu_requirements(self, name: str, extra: str = "") -> list[Requirement]:
        return [need for need in self.requirements(name, extra) if need.name == "libtpu"]

    def unmet(self, requirements: Sequence[Requirement]) -> list[Requirement]:
        return [requirement for requirement in requirements if not self._meets(requirement)]

    def has_version_conflict(self, name: str, dependency: str) -> bool:
        """Return whether the package, or any that it uses, needs another `dependency` version."""
        pending, seen = [name], {name}
        while pending:
            needs = self.requirements(pending.pop())
            if self.unmet([need for need in needs if canonicalize_name(need.name) == dependency]):
                return True
            new = {canonicalize_name(need.name) for need in needs} - seen
            pending += new
            seen |= new
        return False

    def has_jax_for_tpu(self) -> bool:
        """Return whether JAX is installed with the one libtpu version that it works with."""
        needs = self.libtpu_requirements("jax", "tpu")
        return bool(needs) and not self.unmet(needs)

    def _meets(self, requirement: Requirement) -> bool:
        version = self.version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            return False
        name = canonicalize_name(requirement.name)
        return not any(self.unmet(self.requirements(name, e)) for e in requirement.extras)


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
