from collections.abc import Mapping

from tpuexp import Hardware, Trainer, UserError, notify, register

from . import attached
from .devices import CUDA_HINT, gpu_shares, has_gpu, open_cpus, open_gpus
from .on_jax import Jax
from .tpu import Tpu, needs_jax


@register("cpu")
class Cpu(Trainer):
    """The CPU, even where there is an accelerator."""

    def connect(self) -> Hardware:
        import tensorflow as tf

        cpus = open_cpus(self.devices or 1)
        if tf.config.list_logical_devices("GPU") or len(tf.config.list_logical_devices()) < len(
            cpus
        ):
            raise UserError("This process has opened other devices already. Start a new one.")
        if len(cpus) > 1:
            return Hardware(
                "cpu", f"{len(cpus)} logical CPUs", tf.distribute.MirroredStrategy(cpus)
            )
        # XLA is no faster here, and often several times slower: benchmarks/step_time.py.
        return Hardware("cpu", "CPU", tf.distribute.get_strategy())


@register("gpu")
class Gpu(Trainer):
    """One GPU. The workers of a sweep take the machine's GPUs in turn."""

    def is_accelerated(self) -> bool:
        return True

    def attached(self) -> list[str]:
        return attached.nvidia_gpus()

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return gpu_shares(workers, self.devices or 1)

    def connect(self) -> Hardware:
        return _on_gpus(self.devices or 1)


@register("mirrored")
class Mirrored(Trainer):
    """Every GPU of this machine, each with a share of the batch. Without any, logical CPUs."""

    def is_accelerated(self) -> bool:
        return bool(attached.nvidia_gpus())

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return gpu_shares(workers, self.devices)

    def connect(self) -> Hardware:
        if has_gpu():
            return _on_gpus(self.devices)
        if not self.devices:
            notify("There is no GPU to mirror on. trainer.devices=2 splits the CPU.", warning=True)
        return _on_cpus(self.devices)


@register("auto")
class Auto(Trainer):
    """A TPU if there is one, else a GPU, else the CPU. It says which."""

    def check(self) -> None:
        self._accelerator().check()

    def is_accelerated(self) -> bool:
        return attached.has_tpu() or bool(attached.nvidia_gpus())

    def environment(self) -> Mapping[str, str]:
        return self._accelerator().environment()

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return self._accelerator().worker_environments(workers)

    def connect(self) -> Hardware:
        accelerator = self._accelerator()
        if isinstance(accelerator, Jax):
            notify("Only JAX can drive this TPU as things are installed, so this is trainer=jax.")
        if attached.has_tpu() or has_gpu():
            return accelerator.connect()
        return _on_cpus(self.devices)

    def _accelerator(self) -> Trainer:
        kind = Jax if needs_jax() else Tpu if attached.has_tpu() else Gpu
        return kind(devices=self.devices)


def _on_cpus(count: int | None) -> Hardware:
    if attached.nvidia_gpus():
        notify(f"This machine has a GPU that is not used. {CUDA_HINT}", warning=True)
    return Cpu(devices=count).connect()


def _on_gpus(count: int | None) -> Hardware:
    import tensorflow as tf

    gpus = open_gpus(count)
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
    if len(gpus) > 1:
        return Hardware("gpu", f"{len(gpus)} GPUs ({name})", tf.distribute.MirroredStrategy())
    return Hardware("gpu", f"GPU ({name})", tf.distribute.get_strategy(), xla=True)
