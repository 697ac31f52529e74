"""All-reduce training in several processes. The chief runs the loop, and the others follow it.

So only the chief reads or writes the run folder, validates, and decides when to stop.
"""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from tpuexp.catalog.trainer import Hardware
from tpuexp.core.errors import UserError
from tpuexp.training.engines.base import BatchSource
from tpuexp.training.engines.tf_engine import TensorFlowEngine
from tpuexp.training.objective import Objective
from tpuexp.typing import Array, Batch, Tensor

_CHARACTERS_PER_KEY = 1_000_000  # gRPC limits the size of a message


class CommandChannel:
    """Carries the chief's commands to all workers, through TensorFlow's key-value store."""

    def __init__(self) -> None:
        self._store = context.context()  # it has no public name
        self._keys = (f"tpuexp/{number}" for number in count())
        self._sent: list[str] = []

    def send(self, command: str, *arguments: object) -> None:
        text = json.dumps([command, arguments], default=_encode_array) + "\n"
        for start in range(0, len(text), _CHARACTERS_PER_KEY):
            self._sent.append(next(self._keys))
            chunk = text[start : start + _CHARACTERS_PER_KEY]
            self._store.set_config_key_value(self._sent[-1], chunk)

    def receive(self) -> tuple[str, list[Any]]:
        chunks = [self._store.get_config_key_value(next(self._keys))]
        while not chunks[-1].endswith("\n"):
            chunks.append(self._store.get_config_key_value(next(self._keys)))
        command, arguments = json.loads("".join(chunks), object_hook=_decode_array)
        return command, arguments

    def delete_sent(self) -> None:
        """Free the store. Call it only when all workers have acted on what was sent."""
        while self._sent:
            self._store.delete_config_key_value(self._sent.pop())


class ChiefEngine(TensorFlowEngine):
    """Has every worker's engine make the same calls as this one."""

    def __init__(
        self, objective: Objective, hardware: Hardware, micro_batches: int, channel: CommandChannel
    ) -> None:
        super().__init__(objective, hardware, micro_batches)
        self._channel = channel

    def restore(
        self, weights: Sequence[Array], optimizer_state: Sequence[Array], loss_scale: float
    ) -> None:
        self._channel.send("restore", weights, optimizer_state, loss_scale)
        super().restore(weights, optimizer_state, loss_scale)

    def stream(self, batches: BatchSource, seed: int, first_step: int) -> Iterator[Batch]:
        self._channel.send("stream", seed, first_step)
        return super().stream(batches, seed, first_step)

    def train(self, stream: tf.data.Iterator, rows: Array) -> Array:
        self._channel.send("train", rows)
        losses = super().train(stream, rows)
        self._channel.delete_sent()  # the all-reduce shows that every worker has read them
        return losses

    def broadcast_weights(self, weights: Sequence[Array]) -> None:
        self._channel.send("set_weights", weights)
        self.set_weights(weights)


def check_all_agree(hardware: Hardware, digest: str) -> None:
    """Refuse on every process if their digests differ. Every process must call this."""
    own, strategy = tf.constant(list(digest.encode()), tf.float32), hardware.strategy

    def exchange() -> Tensor:
        return strategy.run(lambda: tf.distribute.get_replica_context().all_gather(own[None], 0))

    gathered = strategy.experimental_local_results(tf.function(exchange, autograph=False)())[0]
    if (gathered.numpy() != own.numpy()).any():
        raise UserError(
            "The tasks of this job differ in their config or their data.",
            "Run the same command on each, with the same files.",
        )


def _encode_array(array: Array) -> dict[str, str]:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return {"npy": base64.b64encode(buffer.getvalue()).decode()}


def _decode_array(encoded: dict[str, str]) -> Array:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(encoded["npy"])), allow_pickle=False))
