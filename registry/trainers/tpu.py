"""The trainer that drives a TPU through TensorFlow's `TPUStrategy`."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tpuexp import ConfigError, Hardware, Trainer, UserError, register

from . import attached
from .pod import Pod

if TYPE_CHECKING:
    import tensorflow as tf

# TensorFlow's builds share their files, so all must go before one is installed. This build needs
# an older protobuf, so gcsfs is installed with it, to get versions that work with that protobuf.
TENSORFLOW_RECIPE = (
    "pip uninstall -y tensorflow tensorflow-cpu tensorflow-tpu"
    " && pip install tensorflow-tpu==2.19.1 gcsfs"
)
JAX_RECIPE = "pip install 'jax[tpu]>=0.10'"


@register("tpu")
class Tpu(Trainer):
    """Every core of a TPU VM or pod, by TPUStrategy, in bfloat16. Not yet run on a real TPU."""

    def check(self) -> None:
        pod = self._pod()
        if not (pod or attached.tpu_chips()):
            raise UserError(
                "trainer=tpu needs a TPU: this machine has no TPU chip, and TPU_NAME names no pod.",
                "Run it on a TPU VM, or use trainer=auto, gpu or cpu.",
            )
        if "7x" in attached.tpu_chips():
            raise UserError("TensorFlow cannot drive a TPU7x. Use trainer=jax:", f"  {JAX_RECIPE}")
        if pod and (missing := pod.missing()):
            advice = ["recipes/pod-client.sh, in tpuexp's folder, sets all of it up."]
            if attached.tpu_chips():
                advice.append("For this machine's own chips alone, set TPU_NAME=local.")
            raise UserError(
                f"To drive the pod {pod.name}, which TPU_NAME names, this machine lacks:",
                *(f"  {need}" for need in missing),
                *advice,
            )
        if not attached.is_installed("tensorflow-tpu"):
            raise UserError(
                "There is a TPU, but only the tensorflow-tpu package or JAX can drive it.",
                "In tpuexp's folder, one of these makes an environment that can:",
                "  for trainer=tpu:  recipes/tpu-vm-tensorflow.sh",
                "  for trainer=jax:  recipes/tpu-vm-jax.sh",
                "`tpuexp doctor` tells how to fix this one. To do without, use trainer=cpu.",
            )

    def is_accelerated(self) -> bool:
        return True

    def attached(self) -> list[str]:
        return attached.tpu_chips()

    def recipe(self) -> str:
        return TENSORFLOW_RECIPE

    def environment(self) -> Mapping[str, str]:
        if self._pod():
            return {"TPU_LOAD_LIBRARY": "0"}  # the pod's own servers hold the chips
        variables = {"PJRT_DEVICE": "TPU", "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true"}
        if (libtpu := find_spec("libtpu")) and libtpu.origin:
            library = Path(libtpu.origin).with_name("libtpu.so")
            variables["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = str(library)
        return variables

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return one_worker(workers)

    def connect(self) -> Hardware:
        import tensorflow as tf

        try:
            if pod := self._pod():
                resolver = _connect_to(pod)
            else:
                resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
            tf.tpu.experimental.initialize_tpu_system(resolver)
            strategy = tf.distribute.TPUStrategy(resolver)
        except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
            raise UserError(
                f"Cannot open the TPU: {_reason(error)}",
                "Only one process can use it at a time. To train without it, use trainer=cpu.",
            ) from error
        description = f"TPU ({strategy.num_replicas_in_sync} cores)"
        return Hardware("tpu", description, strategy, xla=True, precision="bfloat16")

    def _pod(self) -> Pod | None:
        return Pod.from_environment()


class OwnChips(Tpu):
    """This machine's chips, whatever TPU_NAME says."""

    def _pod(self) -> None:
        return None


def _connect_to(pod: Pod) -> "tf.distribute.cluster_resolver.TPUClusterResolver":
    import tensorflow as tf

    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            pod.name, zone=pod.zone, project=pod.project
        )
        tf.config.experimental_connect_to_cluster(resolver)
    except Exception as error:  # each of Google's clients raises its own types
        raise UserError(
            f"Cannot reach the pod {pod.name}: {_reason(error)}",
            "Check TPU_NAME, TPU_ZONE and GOOGLE_CLOUD_PROJECT, and this machine's credentials.",
        ) from error
    return resolver


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__


def needs_jax() -> bool:
    """Whether this machine has a TPU that JAX, as installed, can drive and TensorFlow cannot."""
    chips = attached.tpu_chips()
    has_tensorflow = attached.is_installed("tensorflow-tpu") and "7x" not in chips
    return bool(chips) and not has_tensorflow and all(map(attached.is_installed, ("jax", "libtpu")))


def one_worker(workers: int) -> list[dict[str, str]]:
    if workers > 1:
        raise ConfigError(
            "Only one process can open a TPU, so search.workers must be 1.", key="search.workers"
        )
    return [{}]
