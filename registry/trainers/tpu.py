import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from tpuexp import ConfigError, Hardware, Trainer, UserError, register

from . import attached


@register("tpu")
class Tpu(Trainer):
    """Every core of a TPU VM, by TPUStrategy. Not yet run on a real TPU."""

    def check(self) -> None:
        if not attached.has_tpu():
            raise UserError(
                "trainer=tpu needs a TPU: this machine has no TPU chip, and TPU_NAME is not set.",
                "Run it on a TPU VM, or use trainer=auto, gpu or cpu.",
            )
        if not attached.is_installed("tensorflow-tpu"):
            raise UserError(
                "There is a TPU, but only the tensorflow-tpu package can drive it. Install that:",
                "  pip uninstall -y tensorflow && pip install tensorflow-tpu==2.19.1",
                "To train without the TPU, use trainer=cpu.",
            )

    def environment(self) -> Mapping[str, str]:
        variables = {"PJRT_DEVICE": "TPU", "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true"}
        if (libtpu := find_spec("libtpu")) and libtpu.origin:
            library = Path(libtpu.origin).with_name("libtpu.so")
            variables["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = str(library)
        return variables

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        if workers > 1:
            raise ConfigError(
                "Only one process can open a TPU, so search.workers must be 1.",
                key="search.workers",
            )
        return [{}]

    def connect(self) -> Hardware:
        import tensorflow as tf

        name = os.environ.get("TPU_NAME") or "local"
        try:
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
            if name != "local":
                tf.config.experimental_connect_to_cluster(resolver)
            tf.tpu.experimental.initialize_tpu_system(resolver)
            strategy = tf.distribute.TPUStrategy(resolver)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot open the TPU: {str(error).strip().splitlines()[0][:300]}",
                "Only one process can use it at a time. To train without it, use trainer=cpu.",
            ) from error
        return Hardware("tpu", f"TPU ({strategy.num_replicas_in_sync} cores)", strategy, xla=True)
