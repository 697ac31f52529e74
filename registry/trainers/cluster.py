"""The trainers that spread one run over the machines in TF_CONFIG."""

import socket
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tpuexp import ConfigError, Hardware, Trainer, UserError, notify, register

from .devices import has_gpu, open_cpus, open_gpus
from .local import Mirrored
from .tf_config import TfConfig

if TYPE_CHECKING:
    import tensorflow as tf

_POLL_SECONDS = 0.5
_MAX_MISSED_POLLS = 6


@dataclass(kw_only=True)
class _ClusterTrainer(Trainer):
    @property
    def _job(self) -> TfConfig:
        return TfConfig.from_environment(self.name)

    def worker_environments(self, workers: int) -> list[dict[str, str]]:
        raise ConfigError(
            f"trainer={self.name} spreads one run over machines, and cannot sweep.",
            "To spread a sweep's trials, use hydra/launcher=ray or submitit_slurm, or run the "
            "same command with search.storage on each machine.",
            key="trainer",
        )

    def _resolver(self, gpus: int) -> "tf.distribute.cluster_resolver.ClusterResolver":
        import tensorflow as tf

        job = self._job
        return tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(job.cluster),
            task_type=job.task,
            task_id=job.index,
            num_accelerators={"GPU": gpus},
            rpc_layer="grpc",
        )


@register("multi_worker")
class MultiWorker(_ClusterTrainer):
    """The machines in TF_CONFIG, in step by all-reduce. Run the same command on each."""

    def check(self) -> None:
        if self._job.count("ps"):
            raise UserError("TF_CONFIG has ps tasks, which are for trainer=parameter_server.")

    def role(self) -> Literal["alone", "chief", "worker"]:
        if not self._job.count("worker"):
            return "alone"
        return "chief" if self._job.task == "chief" else "worker"

    def connect(self) -> Hardware:
        import tensorflow as tf

        if self.role() == "alone":
            return Mirrored(devices=self.devices).connect()
        tasks = 1 + self._job.count("worker")
        per_task = max(self.devices // tasks, 1) if self.devices else None
        gpus = len(open_gpus(per_task)) if has_gpu() else 0
        if not gpus:
            open_cpus(1)
        strategy = tf.distribute.MultiWorkerMirroredStrategy(self._resolver(gpus))
        devices = {0: "a CPU", 1: "1 GPU"}.get(gpus, f"{gpus} GPUs")
        return Hardware("gpu" if gpus else "cpu", f"{tasks} workers, each with {devices}", strategy)


@register("parameter_server")
class ParameterServer(_ClusterTrainer):
    """The machines in TF_CONFIG: workers step at their own pace; servers hold the weights."""

    def check(self) -> None:
        if not (self._job.count("ps") and self._job.count("worker")):
            raise UserError(
                "trainer=parameter_server needs a chief, a worker and a ps in TF_CONFIG.",
                "If it names no chief, the first worker becomes the chief, and takes no steps.",
            )
        if self.xla is True:
            raise ConfigError("XLA cannot reach weights on another machine.", key="trainer.xla")

    def environment(self) -> dict[str, str]:
        return {"GRPC_FAIL_FAST": "use_caller"}  # or a lost worker takes the job with it

    def role(self) -> Literal["chief", "server"]:
        return "chief" if self._job.task == "chief" else "server"

    def connect(self) -> Hardware:
        import tensorflow as tf

        gpus = len(open_gpus(1)) if has_gpu() else 0
        strategy = tf.distribute.ParameterServerStrategy(self._resolver(gpus))
        description = f"{self._job.count('worker')} worker and {self._job.count('ps')} ps tasks"
        return Hardware("gpu" if gpus else "cpu", description, strategy)

    def serve(self) -> None:
        import tensorflow as tf

        job = self._job
        if has_gpu():
            open_gpus(1)
        server = tf.distribute.Server(
            tf.train.ClusterSpec(job.cluster), job.task, job.index, "grpc"
        )
        notify(f"Serving as {job.task} {job.index} at {server.target}, until the chief ends.")
        host, _, port = job.cluster["chief"][0].rpartition(":")
        _wait_for_end_of((host.strip("[]"), int(port)))


def _wait_for_end_of(address: tuple[str, int]) -> None:
    """TensorFlow's servers run for ever, so a task watches the chief's port come and go."""
    missed = None  # until the chief has been seen
    while missed is None or missed < _MAX_MISSED_POLLS:
        try:
            socket.create_connection(address, timeout=10).close()
            missed = 0
        except OSError:
            missed = None if missed is None else missed + 1
        time.sleep(_POLL_SECONDS)
