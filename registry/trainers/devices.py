"""Opens a machine's CPUs and GPUs for TensorFlow."""

import contextlib
from typing import TYPE_CHECKING

from tpuexp import ConfigError, UserError, install_command

from . import attached

if TYPE_CHECKING:
    import tensorflow as tf


def cuda_hint() -> str:
    return f"TensorFlow needs CUDA's libraries: {install_command('gpu')}"


def open_cpus(count: int) -> list[str]:
    """Split the CPU into `count` logical devices, hide any GPU, and return the devices' names."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # the devices are open already
        tf.config.set_visible_devices([], "GPU")
        if count > 1:
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], parts
            )
    return [f"CPU:{index}" for index in range(count)]


def open_gpus(count: int | None) -> "list[tf.config.PhysicalDevice]":
    """Open the first `count` GPUs, or all of them."""
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise UserError(
            "trainer=gpu needs a GPU, and TensorFlow sees none.",
            cuda_hint() if attached.nvidia_gpus() else "Use trainer=auto or trainer=cpu.",
        )
    if count and count > len(gpus):
        raise ConfigError(f"{count} GPUs are asked for, and TensorFlow sees {len(gpus)}.")
    with contextlib.suppress(RuntimeError):  # the devices are open already
        tf.config.set_visible_devices(gpus[:count], "GPU")
        for gpu in gpus[:count]:
            tf.config.experimental.set_memory_growth(gpu, True)  # workers may share it
    return list(gpus[:count])


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def gpu_shares(workers: int, each: int | None) -> list[dict[str, str]]:
    """Give each worker of a sweep `each` GPUs in turn. By default they share all equally."""
    gpus = attached.nvidia_gpus()
    if not gpus:
        return [{} for _ in range(workers)]
    each = min(each or max(len(gpus) // workers, 1), len(gpus))
    places = (range(worker * each, (worker + 1) * each) for worker in range(workers))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[n % len(gpus)] for n in own)} for own in places]
