import contextlib
from collections.abc import Mapping
from typing import Any

from tpuexp import Hardware, Trainer, UserError, notify, register

from . import attached
from .devices import gpu_shares
from .tpu import JAX_RECIPE, one_worker

_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


@register("jax")
class Jax(Trainer):
    """Every TPU chip or GPU of this machine, or its CPU, through Keras's JAX backend."""

    def check(self) -> None:
        if attached.tpu_chips() and not all(map(attached.is_installed, ("jax", "libtpu"))):
            raise UserError(
                "There is a TPU, which JAX cannot drive yet. Install:", f"  {JAX_RECIPE}"
            )
        if not attached.is_installed("jax"):
            raise UserError("trainer=jax needs JAX. In tpuexp's folder: pip install '.[jax]'")

    def is_accelerated(self) -> bool:
        return _platform() != "cpu"

    def recipe(self) -> str:
        return JAX_RECIPE

    def environment(self) -> Mapping[str, str]:
        # Named, since JAX would look for a TPU by asking a metadata server, or fall back silently.
        platform = _platform()
        return {
            "KERAS_BACKEND": "jax",
            "JAX_PLATFORMS": platform if platform == "cpu" else f"{platform},cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # workers may share a GPU
        }

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return one_worker(workers) if attached.tpu_chips() else gpu_shares(workers, self.devices)

    def connect(self) -> Hardware:
        import jax
        import tensorflow as tf

        with contextlib.suppress(RuntimeError):  # the devices are open already
            tf.config.set_visible_devices([], "GPU")  # TensorFlow only feeds the batches
            if _platform() == "cpu":
                jax.config.update("jax_num_cpu_devices", self.devices or 1)
        try:
            devices = jax.devices()[: self.devices]
        except RuntimeError as error:
            raise UserError(
                f"JAX cannot open its devices: {str(error).strip().splitlines()[0][:300]}",
                "`tpuexp doctor` may tell why. To train without them, use trainer=cpu.",
            ) from error
        if jax.process_count() > 1:
            raise UserError("trainer=jax drives one machine. For a pod, use trainer=tpu.")
        kind: Any = devices[0].platform
        if kind == "cpu" and attached.nvidia_gpus():
            notify(
                "This machine has a GPU that is not used: pip install 'jax[cuda12]'", warning=True
            )
        return Hardware(
            kind,
            f"JAX on {len(devices)} × {devices[0].device_kind}",
            tf.distribute.get_strategy(),
            xla=True,
            precision="bfloat16" if kind == "tpu" else "float32",
            jax_devices=devices,
        )


def _platform() -> str:
    if attached.tpu_chips():
        return "tpu"
    has_cuda = attached.nvidia_gpus() and any(map(attached.is_installed, _CUDA_PLUGINS))
    return "cuda" if has_cuda else "cpu"
