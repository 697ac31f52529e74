"""`tpuexp doctor`. It uses neither the network nor TensorFlow, which may be what is broken."""

import os
import platform
import sys
from collections import Counter

from tpuexp.catalog.lookup import find
from tpuexp.cli.arguments import Parser
from tpuexp.core.errors import UserError
from tpuexp.core.extras import install_command
from tpuexp.data.cache import VARIABLE, cache_root
from tpuexp.preflight.conflicts import Conflict, Setup
from tpuexp.preflight.installed import Installed
from tpuexp.report.terminal import open_terminal

_DEVELOPMENT_EXTRAS = ("dev", "test")


def doctor(parser: Parser, arguments: list[str]) -> None:
    """Show versions and devices, and how to fix any conflict."""
    parser.parse(arguments)
    tpu, pod = find("trainer", "tpu")(), os.environ.get("TPU_NAME", "")
    installed, passed_over = Installed(), find("trainer", "auto")().passed_over()
    # Where JAX drives this machine's chips, TPU_NAME is at most their own name.
    is_client = not passed_over and pod not in ("", "local") and installed.version("tensorflow-tpu")
    setup = Setup(
        installed,
        sys.version_info[:2],
        tpu.attached(),
        pod if is_client else None,
        tpu.recipe(),
        find("trainer", "jax")().recipe(),
    )
    conflicts = [*setup.conflicts(), *_environment_conflicts(setup)]
    with open_terminal() as terminal:
        for name, value in (_software(setup) | _machine(setup)).items():
            terminal.line(f"{name:<11} {value}")
        if passed_over:
            terminal.line(f"Warning: {passed_over}", "yellow")
        if conflicts:
            raise UserError(*(line for c in conflicts for line in (c.what, f"  {c.fix}")))
        for line in _advice(setup):
            terminal.line(line)
        terminal.line("OK: no conflicts.", "green")


def _software(setup: Setup) -> dict[str, str]:
    installed = setup.installed

    def versions(*names: str) -> str:
        found = (f"{name} {version}" for name in names if (version := installed.version(name)))
        return ", ".join(found) or "not installed"

    extras = [extra for extra in installed.extras("tpuexp") if extra not in _DEVELOPMENT_EXTRAS]
    missing = [e for e in extras if installed.unmet(installed.requirements("tpuexp", e))]
    return {
        "Python": f"{platform.python_version()} ({sys.executable})",
        "tpuexp": installed.version("tpuexp") or "not installed",
        "TensorFlow": versions(*setup.builds),
        "Keras": versions("keras", "keras-hub"),
        "JAX": versions("jax", "jaxlib"),
        "libtpu": installed.version("libtpu") or "not installed",
        "Extras": ", ".join(extra for extra in extras if extra not in missing) or "none",
        "Not added": ", ".join(missing) or "none",
    }


def _machine(setup: Setup) -> dict[str, str]:
    tpus = [f"{count} × {kind}" for kind, count in Counter(setup.chips).items()]
    if setup.pod:
        tpus.append(f"the pod {setup.pod}")
    return {
        "TPU": ", ".join(tpus) or "none",
        "GPUs": str(len(find("trainer", "gpu")().attached()) or "none"),
        "TF_CONFIG": os.environ.get("TF_CONFIG") or "not set",
        "Cache": os.environ.get(VARIABLE) or str(cache_root()),  # a URL is shown, not opened
    }


def _environment_conflicts(setup: Setup) -> list[Conflict]:
    conflicts, is_remote = [], os.environ.get(VARIABLE, "").startswith("gs://")
    if is_remote and not setup.installed.version("gcsfs"):
        conflicts.append(Conflict("A cache on gs:// needs gcsfs.", install_command("gcs")))
    if os.environ.get("TF_CONFIG"):
        try:
            find("trainer", "multi_worker")().role()
        except UserError as error:
            what, *rest = str(error).splitlines()
            conflicts.append(Conflict(what, rest[0].strip() if rest else "unset TF_CONFIG"))
    return conflicts


def _advice(setup: Setup) -> list[str]:
    installed, has_tpu_build = setup.installed, "tensorflow-tpu" in setup.builds
    lines = ["To add an extra, put its name in place of EXTRA:", f"  {install_command('EXTRA')}"]
    if setup.chips or setup.pod:
        trainer = "tpu" if has_tpu_build and setup.allows_tpu_build else "jax"
        lines.append(f"trainer=auto takes the TPU, as trainer={trainer}.")
        if trainer == "jax" and setup.allows_tpu_build:
            lines += ["For trainer=tpu instead:", f"  {setup.tensorflow_recipe}"]
    elif find("trainer", "gpu")().attached():
        if installed.unmet(installed.requirements("tpuexp", "gpu")) and not has_tpu_build:
            lines.append("If the CUDA libraries are missing, run:")
            lines.append(f"  {install_command('gpu')}")
    elif not installed.has_jax_for_tpu() and not has_tpu_build:
        lines.append("For the estimates of `check --tpu`, run:")
        lines.append(f"  {install_command('tpu-compiler')}")
    if has_tpu_build:
        lines.append("Installing tpuexp or an extra brings tensorflow back. After that, run:")
        lines.append(f"  {setup.tensorflow_recipe}")
    return lines
