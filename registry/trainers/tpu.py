import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from tpuexp import ConfigError, Hardware, Trainer, UserError, register

from . import attached

# The builds share their files, so all must go before one is installed.
TENSORFLOW_RECIPE = (
    "pip uninstall -y tensorflow tensorflow-cpu tensorflow-tpu"
    " && pip install tensorflow-tpu==2.19.1"
)
JAX_RECIPE = "pip install 'jax[tpu]>=0.10'"


@register("tpu")
class Tpu(Trainer):
    """Every core of a TPU VM or pod, by TPUStrategy, in bfloat16. Not yet run on a real TPU."""

    def check(self) -> None:
        if not attached.has_tpu():
            raise UserError(
                "trainer=tpu needs a TPU: this machine has no TPU chip, and TPU_NAME names no pod.",
                "Run it on a TPU VM, or use trainer=auto, gpu or cpu.",
            )
        if "7x" in attached.tpu_chips():
            raise UserError("TensorFlow cannot drive a TPU7x. Use trainer=jax:", f"  {JAX_RECIPE}")
        if not attached.is_installed("tensorflow-tpu"):
            raise UserError(
                "There is a TPU, but only the tensorflow-tpu package or JAX can drive it:",
                f"  for trainer=tpu:  {TENSORFLOW_RECIPE}",
                f"  for trainer=jax:  {JAX_RECIPE}",
                "`tpuexp doctor` tells which suits. To train without the TPU, use trainer=cpu.",
            )
        if attached.pod_name() and not os.environ.get("TPUEXP_CACHE", "").startswith("gs://"):
            raise UserError(
                f"The machines of the pod {attached.pod_name()} read their shards themselves.",
                "Put the cache where all can: export TPUEXP_CACHE=gs://BUCKET/cache",
                "For this machine's own chips alone, set TPU_NAME=local.",
            )

    def is_accelerated(self) -> bool:
        return True

    def attached(self) -> list[str]:
        return attached.tpu_chips()

    def recipe(self) -> str:
        return TENSORFLOW_RECIPE

    def environment(self) -> Mapping[str, str]:
        if attached.pod_name():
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
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
                attached.pod_name() or "local"
            )
            if attached.pod_name():
                tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
            strategy = tf.distribute.TPUStrategy(resolver)
        except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
            raise UserError(
                f"Cannot open the TPU: {str(error).strip().splitlines()[0][:300]}",
                "Only one process can use it at a time. To train without it, use trainer=cpu.",
            ) from error
        description = f"TPU ({strategy.num_replicas_in_sync} cores)"
        return Hardware("tpu", description, strategy, xla=True, precision="bfloat16")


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
