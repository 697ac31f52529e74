"""Finds installs that pip allows but that do not work, with the commands that fix each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from packaging.version import Version

from tpuexp.preflight.installed import Installed

_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_LAST_PYTHON_OF_TPU_BUILD = (3, 12)
_FIRST_THAT_ABORTS = Version("2.20.0.dev0")


@dataclass(frozen=True)
class Conflict:
    what: str
    fix: str
    """A shell command."""


@dataclass(frozen=True)
class Setup:
    """A machine's packages and TPUs, with the install commands for each way to drive a TPU."""

    installed: Installed
    python: tuple[int, int]
    chips: list[str]
    pod: str | None
    tensorflow_recipe: str
    jax_recipe: str

    @property
    def builds(self) -> list[str]:
        return [name for name in _BUILDS if self.installed.version(name)]

    @property
    def allows_tpu_build(self) -> bool:
        return self.python <= _LAST_PYTHON_OF_TPU_BUILD and "7x" not in self.chips

    def conflicts(self) -> list[Conflict]:
        # Only the first of these is reported, since its fix replaces the others' packages too.
        first = islice(chain(self._tensorflow_conflicts(), self._tpu_conflicts()), 1)
        return [*first, *self._keras_conflicts()]

    def _tensorflow_conflicts(self) -> Iterator[Conflict]:
        builds, version = self.builds, self.installed.version("tensorflow-tpu")
        plain = self._jax_command() if self.chips and version else self._reinstall_command()
        fix = self.tensorflow_recipe if version and self.allows_tpu_build else plain
        if not builds:
            yield Conflict("TensorFlow is not installed.", fix)
        elif len(builds) > 1:
            yield Conflict(f"{' and '.join(builds)} overwrite each other's files.", fix)
        elif version and self.python > _LAST_PYTHON_OF_TPU_BUILD:
            yield Conflict("tensorflow-tpu needs Python 3.12 or older; JAX does not.", fix)
        elif version and Version(version) >= _FIRST_THAT_ABORTS:
            what = f"tensorflow-tpu {version} is too new: 2.20 aborts as it is imported."
            yield Conflict(what, fix)
        elif self.installed.lacks_file(builds[0], "tensorflow/__init__.py"):
            yield Conflict(f"{builds[0]} lost its files when another build was removed.", fix)

    def _tpu_conflicts(self) -> Iterator[Conflict]:
        installed, has_tpu_build = self.installed, "tensorflow-tpu" in self.builds
        has_jax, libtpu = installed.has_jax_for_tpu(), installed.version("libtpu")
        found = f"but {libtpu or 'none'} is installed."
        for need in installed.unmet(installed.libtpu_requirements("tensorflow-tpu")):
            what = f"tensorflow-tpu needs libtpu{need.specifier}, {found}"
            if self.allows_tpu_build and not has_jax:
                yield Conflict(what, self.tensorflow_recipe)
            else:
                what += " JAX and it cannot both have their libtpu."
                yield Conflict(what, self._jax_command())
        if libtpu and not has_tpu_build:
            for need in installed.unmet(installed.libtpu_requirements("jax", "tpu")):
                yield Conflict(f"JAX needs libtpu{need.specifier}, {found}", self.jax_recipe)
        if self.chips and not has_jax and not (has_tpu_build and self.allows_tpu_build):
            yield Conflict("Nothing that is installed can drive this TPU.", self._jax_command())
        if has_tpu_build and installed.has_version_conflict("gcsfs", "protobuf"):
            what = f"gcsfs does not import on protobuf {installed.version('protobuf')}."
            yield Conflict(what, self.tensorflow_recipe)

    def _keras_conflicts(self) -> Iterator[Conflict]:
        hub, keras = self.installed.version("keras-hub"), self.installed.version("keras")
        if hub and keras and Version(hub).release < (0, 33) and Version(keras).release >= (3, 16):
            what = f"keras-hub {hub} does not import on Keras {keras}."
            yield Conflict(what, "pip install 'keras<3.16'")

    def _reinstall_command(self) -> str:
        """Uninstall every build, since removing one deletes the files of the others too."""
        stale = self.builds
        has_libtpu = "tensorflow-tpu" in stale and self.installed.version("libtpu")
        if has_libtpu and not self.installed.has_jax_for_tpu():
            stale.append("libtpu")
        build = "tensorflow-cpu" if self.builds == ["tensorflow-cpu"] else "tensorflow"
        install = f"pip install {build}"
        return f"pip uninstall -y {' '.join(stale)} && {install}" if stale else install

    def _jax_command(self) -> str:
        if "tensorflow-tpu" in self.builds:
            return f"{self._reinstall_command()} && {self.jax_recipe}"
        return self.jax_recipe
