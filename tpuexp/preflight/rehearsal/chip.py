"""The stand-in for a TPU's chips. Everything above them is TensorFlow's own code, and ours.

Logical CPUs hold each core's variables and batches. `tpu.replicate` traces every computation as it
would for a chip, but into a function that is inspected and then replayed or skipped.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.tpu import tpu

from tpuexp.preflight.rehearsal.replay import Computation, replay


def stand_in(
    cores: int,
    inspect: Callable[[Computation], None],
    *,
    executes: bool = False,
    servers: Sequence[str] = (),
) -> None:
    """Replace the TPU for the rest of this process, which must not have run an op yet.

    Unless `executes` is set, every result is zeros and no weight changes. With `servers`, the cores
    are divided among those processes, each of which runs `serve`, and they resolve as a pod.
    """
    # The extra CPU is the host.
    logical_cpus = [tf.config.LogicalDeviceConfiguration()] * (cores + 1)
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_cpus
    )
    devices = _devices(cores, len(servers))
    tf.distribute.cluster_resolver.TPUClusterResolver = _resolver(devices, servers)
    tf.tpu.experimental.initialize_tpu_system = lambda resolver: None
    if executes:
        # A packed variable has one handle for all cores, which only a TPU's runtime can take apart.
        tf.distribute.TPUStrategy._enable_packed_variable_in_eager_mode = property(
            lambda strategy: False, lambda strategy, value: None
        )
    replicate = tpu.replicate

    def replicate_without_a_chip(*arguments: object, **options: object) -> object:
        def on_chips() -> object:
            return replicate(*arguments, **options)

        computation = tf.function(on_chips, autograph=False).get_concrete_function()
        with tf.init_scope():
            inspect(computation)
        if executes:
            return replay(computation, devices)
        return tf.nest.map_structure(_zeros, computation.structured_outputs)

    tpu.replicate = replicate_without_a_chip


def serve(servers: Sequence[str], index: int, cores: int) -> None:
    """Act as one machine of a pod that has `cores` in all."""
    config = tf.compat.v1.ConfigProto(device_count={"CPU": cores // len(servers) + 1})
    tf.distribute.Server({"worker": list(servers)}, "worker", index, config=config).join()


class _Core(str):
    """The name of a logical CPU. TPUStrategy takes the devices whose names contain a TPU's."""

    def __contains__(self, text: object) -> bool:
        return text == "device:TPU:" or str(text) in str(self)

    @property
    def name(self) -> "_Core":
        return self


def _devices(cores: int, servers: int) -> list[_Core]:
    job, machines = ("worker", servers) if servers else ("localhost", 1)
    return [
        _Core(f"/job:{job}/replica:0/task:{machine}/device:CPU:{number + 1}")
        for machine in range(machines)
        for number in range(cores // machines)
    ]


def _resolver(devices: Sequence[_Core], servers: Sequence[str]) -> type:
    machines = len(servers) or 1

    class Resolver(tf.distribute.cluster_resolver.TPUClusterResolver):  # type: ignore[misc]
        """Asks neither the chips nor Google's API."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__("local")

        def get_tpu_system_metadata(self) -> tf.tpu.experimental.TPUSystemMetadata:
            each = len(devices) // machines
            return tf.tpu.experimental.TPUSystemMetadata(
                len(devices), machines, each, None, devices
            )

        def cluster_spec(self) -> tf.train.ClusterSpec:
            return tf.train.ClusterSpec({"worker": list(servers)} if servers else {})

        def master(self, *arguments: object, **options: object) -> str:
            return f"grpc://{servers[0]}" if servers else ""

        def get_coordination_service_leader(self) -> str:
            return ""

    return Resolver


def _zeros(result: tf.Tensor) -> tf.Tensor:
    return tf.zeros(result.shape, result.dtype)
