"""The trainers for one machine's CPU and GPUs, and `trainer=auto`, which chooses among all."""

from collections.abc import Mapping

from tpuexp import Hardware, HostGroup, Trainer, UserError, notify, register

from . import attached
from .devices import cuda_hint, gpu_shares, has_gpu, open_cpus, open_gpus
from .on_jax import Jax
from .pod import Pod
from .tpu import OwnChips, Tpu, needs_jax


@register("cpu")
class Cpu(Trainer):
    """The CPU, even where there is an accelerator."""

    def connect(self) -> Hardware:
        import tensorflow as tf

        cpus = open_cpus(self.devices or 1)
        has_other_devices = len(tf.config.list_logical_devices()) < len(cpus)
        if has_other_devices or tf.config.list_logical_devices("GPU"):
            raise UserError("This process has opened other devices already. Start a new one.")
        if len(cpus) > 1:
            strategy = tf.distribute.MirroredStrategy(cpus)
            return Hardware("cpu", f"{len(cpus)} logical CPUs", strategy)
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
        if reason := self.passed_over():
            notify(reason, warning=True)
        self._accelerator().check()

    def passed_over(self) -> str:
        pod = Pod.from_environment()
        if not pod or not (missing := pod.missing()) or needs_jax():  # JAX finds its own slice
            return ""
        return (
            f"TPU_NAME={pod.name} is ignored. To drive it as a pod, this machine lacks: "
            f"{'; '.join(missing)}. recipes/pod-client.sh sets that up."
        )

    def is_accelerated(self) -> bool:
        return _has_tpu() or bool(attached.nvidia_gpus())

    def environment(self) -> Mapping[str, str]:
        return self._accelerator().environment()

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        return self._accelerator().worker_environments(workers)

    def host_group(self) -> HostGroup | None:
        return self._accelerator().host_group()

    def join(self, group: HostGroup) -> None:
        self._accelerator().join(group)

    def connect(self) -> Hardware:
        accelerator = self._accelerator()
        if isinstance(accelerator, Jax):
            notify("Only JAX can drive this TPU as things are installed, so this is trainer=jax.")
        if _has_tpu() or has_gpu():
            return accelerator.connect()
        return _on_cpus(self.devices)

    def _accelerator(self) -> Trainer:
        if needs_jax():
            return Jax(devices=self.devices)
        if _is_pod_client():
            return Tpu(devices=self.devices)
        return (OwnChips if attached.tpu_chips() else Gpu)(devices=self.devices)


def _is_pod_client() -> bool:
    """Many tools set TPU_NAME, so by itself it is no sign that a pod is wanted."""
    pod = Pod.from_environment()
    return pod is not None and not pod.missing()


def _has_tpu() -> bool:
    return bool(attached.tpu_chips()) or _is_pod_client()


def _on_cpus(count: int | None) -> Hardware:
    if attached.nvidia_gpus():
        notify(f"This machine has a GPU that is not used. {cuda_hint()}", warning=True)
    return Cpu(devices=count).connect()


def _on_gpus(count: int | None) -> Hardware:
    import tensorflow as tf

    gpus = open_gpus(count)
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unnamed")
    if len(gpus) > 1:
        return Hardware("gpu", f"{len(gpus)} GPUs ({name})", tf.distribute.MirroredStrategy())
    return Hardware("gpu", f"GPU ({name})", tf.distribute.get_strategy(), xla=True)
