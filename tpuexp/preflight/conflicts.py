"""Installs that pip allows but that do not work, and the commands that mend each."""

from dataclasses import dataclass

from packaging.version import Version

from tpuexp.preflight.installed import Installed

BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_LAST_PYTHON_OF_TPU_BUILD = (3, 12)
_FIRST_THAT_ABORTS = Version("2.20.0.dev0")


@dataclass(frozen=True)
class Conflict:
    what: str
    mend: str


@dataclass(frozen=True)
class Setup:
    installed: Installed
    python: tuple[int, int]
    chips: list[str]
    pod: str | None
    tensorflow_recipe: str
    jax_recipe: str

    @property
    def builds(self) -> list[str]:
        return [name for name in BUILDS if self.installed.version(name)]

    @property
    def allows_tpu_build(self) -> bool:
        return self.python <= _LAST_PYTHON_OF_TPU_BUILD and "7x" not in self.chips

    def plain_tensorflow(self) -> str:
        """Removing one build takes the files of the others along, so all go."""
        stale = [*self.builds, *["libtpu"] * self._has_tensorflows_libtpu()]
        build = "tensorflow-cpu" if self.builds == ["tensorflow-cpu"] else "tensorflow"
        return f"pip uninstall -y {' '.join(stale)} && " * bool(stale) + f"pip install {build}"

    def for_jax(self) -> str:
        has_tpu_build = "tensorflow-tpu" in self.builds
        return f"{self.plain_tensorflow()} && " * has_tpu_build + self.jax_recipe

    def conflicts(self) -> list[Conflict]:
        # One at most of these, since its commands replace all that the others concern.
        first = self._of_tensorflow() or self._of_libtpu() or self._of_tpu() or self._of_gcsfs()
        return [*first, *self._of_keras()]

    def _of_tensorflow(self) -> list[Conflict]:
        builds, version = self.builds, self.installed.version("tensorflow-tpu")
        plain = self.for_jax() if self.chips and version else self.plain_tensorflow()
        mend = self.tensorflow_recipe if version and self.allows_tpu_build else plain
        if not builds:
            return [Conflict("TensorFlow is not installed.", mend)]
        if len(builds) > 1:
            return [Conflict(f"{' and '.join(builds)} overwrite each other's files.", mend)]
        if version and self.python > _LAST_PYTHON_OF_TPU_BUILD:
            return [Conflict("tensorflow-tpu needs Python 3.12 or older; JAX does not.", mend)]
        if version and Version(version) >= _FIRST_THAT_ABORTS:
            what = f"tensorflow-tpu {version} is too new: 2.20 aborts as it is imported."
            return [Conflict(what, mend)]
        if self.installed.lacks_file(builds[0], "tensorflow/__init__.py"):
            return [Conflict(f"{builds[0]} lost its files when another build was removed.", mend)]
        return []

    def _of_libtpu(self) -> list[Conflict]:
        installed = self.installed
        found = f"but {installed.version('libtpu') or 'none'} is installed."
        for need in installed.unmet(installed.requirements("tensorflow-tpu")):
            if need.name == "libtpu":
                wants_jax = installed.has_jax_for_tpu() or not self.allows_tpu_build
                what = f"tensorflow-tpu needs {need.name}{need.specifier}, {found}"
                what += " JAX and it cannot both have their libtpu." * wants_jax
                return [Conflict(what, self.for_jax() if wants_jax else self.tensorflow_recipe)]
        if installed.version("libtpu") and "tensorflow-tpu" not in self.builds:
            for need in installed.unmet(installed.requirements("jax", "tpu")):
                if need.name == "libtpu":
                    return [Conflict(f"JAX needs libtpu{need.specifier}, {found}", self.jax_recipe)]
        return []

    def _of_tpu(self) -> list[Conflict]:
        if "tensorflow-tpu" in self.builds and self.allows_tpu_build:
            return []
        if self.chips and not self.installed.has_jax_for_tpu():
            return [Conflict("Nothing that is installed can drive this TPU.", self.for_jax())]
        return []

    def _of_gcsfs(self) -> list[Conflict]:
        installed = self.installed
        if "tensorflow-tpu" not in self.builds or not installed.is_at_odds("gcsfs", "protobuf"):
            return []
        what = f"gcsfs does not import on protobuf {installed.version('protobuf')}."
        return [Conflict(what, self.tensorflow_recipe)]

    def _of_keras(self) -> list[Conflict]:
        hub, keras = self.installed.version("keras-hub"), self.installed.version("keras")
        if hub and keras and Version(hub).release < (0, 33) and Version(keras).release >= (3, 16):
            what = f"keras-hub {hub} does not import on Keras {keras}."
            return [Conflict(what, "pip install 'keras<3.16'")]
        return []

    def _has_tensorflows_libtpu(self) -> bool:
        has_both = all(map(self.installed.version, ("tensorflow-tpu", "libtpu")))
        return has_both and not self.installed.has_jax_for_tpu()
