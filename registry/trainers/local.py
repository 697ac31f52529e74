import contextlib
from collections.abc import Mapping

from tpuexp import Hardware, Trainer, UserError, notify, register

from . import attached
from .tpu import Tpu

_CUDA_HINT = "TensorFlow needs CUDA's libraries. In tpuexp's folder: pip install '.[gpu]'"


@register("cpu")
class Cpu(Trainer):
    """The CPU, even where there is an accelerator."""

    def connect(self) -> Hardware:
        import tensorflow as tf

        with contextlib.suppress(RuntimeError):  # the devices are open already
            tf.config.set_visible_devices([], "GPU")
        if tf.config.list_logical_devices("GPU"):
            raise UserError("This process already uses a GPU. Start a new one for trainer=cpu.")
        # XLA is no faster here, and often several times slower: benchmarks/step_time.py.
        return Hardware("cpu", "CPU", tf.distribute.get_strategy())


@register("gpu")
class Gpu(Trainer):
    """One GPU. The workers of a sweep take the machine's GPUs in turn."""

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        gpus = attached.nvidia_gpus()
        if not gpus:
            return super().worker_environments(workers)
        return [{"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]} for worker in range(workers)]

    def connect(self) -> Hardware:
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        if not gpus:
            raise UserError(
                "trainer=gpu needs a GPU, and TensorFlow sees none.",
                _CUDA_HINT if attached.nvidia_gpus() else "Use trainer=auto or trainer=cpu.",
            )
        with contextlib.suppress(RuntimeError):  # the devices are open already
            tf.config.set_visible_devices(gpus[0], "GPU")
            tf.config.experimental.set_memory_growth(gpus[0], True)  # workers may share it
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
        return Hardware("gpu", f"GPU ({name})", tf.distribute.get_strategy(), xla=True)


@register("auto")
class Auto(Trainer):
    """A TPU if there is one, else a GPU, else the CPU. It says which."""

    def check(self) -> None:
        self._accelerator().check()

    def environment(self) -> Mapping[str, str]:
        return self._accelerator().environment()

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return self._accelerator().worker_environments(workers)

    def connect(self) -> Hardware:
        import tensorflow as tf

        if attached.has_tpu() or tf.config.list_physical_devices("GPU"):
            return self._accelerator().connect()
        if attached.nvidia_gpus():
            notify(f"This machine has a GPU that is not used. {_CUDA_HINT}", warning=True)
        return Cpu().connect()

    def _accelerator(self) -> Trainer:
        return Tpu() if attached.has_tpu() else Gpu()
