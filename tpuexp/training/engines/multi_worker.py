"""All-reduce in several processes: the chief runs the loop, and tells the others its steps.

So only the chief reads or writes the run folder, validates, and decides when to stop.
"""

import base64
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.core.errors import UserError, first_line
from tpuexp.data.batches import TrainingBatches
from tpuexp.data.shards import Prepared
from tpuexp.training.engines.tf_engine import TensorFlowEngine
from tpuexp.training.objective import Objective

if TYPE_CHECKING:
    from tpuexp.training.session import Session

_CHARACTERS_A_KEY = 1_000_000  # gRPC limits a message


class CommandChannel:
    """From the chief to all others, through the key-value store of TensorFlow's coordinator."""

    def __init__(self) -> None:
        self._store = context.context()  # it has no public name
        self._keys = (f"tpuexp/{number}" for number in count())
        self._sent: list[str] = []

    def send(self, *order: Any) -> None:
        text = json.dumps(order) + "\n"
        for start in range(0, len(text), _CHARACTERS_A_KEY):
            self._sent.append(next(self._keys))
            self._store.set_config_key_value(self._sent[-1], text[start:][:_CHARACTERS_A_KEY])

    def receive(self) -> list[Any]:
        pieces = [self._store.get_config_key_value(next(self._keys))]
        while not pieces[-1].endswith("\n"):
            pieces.append(self._store.get_config_key_value(next(self._keys)))
        return list(json.loads("".join(pieces)))

    def forget(self) -> None:
        """Call it once all have acted on what was sent."""
        while self._sent:
            self._store.delete_config_key_value(self._sent.pop())

    def agree(self, hardware: Hardware, digest: str) -> None:
        """Every process calls this, and all refuse if their experiments or data differ."""
        own = tf.constant(list(digest.encode()), tf.float32)
        strategy = hardware.strategy

        def exchange() -> Any:
            return strategy.run(
                lambda: tf.distribute.get_replica_context().all_gather(own[None], 0)
            )

        every = strategy.experimental_local_results(tf.function(exchange, autograph=False)())[0]
        if (every.numpy() != own.numpy()).any():
            raise UserError(
                "The tasks of this job differ in their config or their data.",
                "Run the same command on each, with the same files.",
            )


class ChiefEngine(TensorFlowEngine):
    def __init__(
        self, objective: Objective, hardware: Hardware, pieces: int, orders: CommandChannel
    ) -> None:
        super().__init__(objective, hardware, pieces)
        self._orders = orders

    def stream(self, batches: TrainingBatches, seed: int, first_step: int) -> Any:
        if first_step:  # from a checkpoint, which only the chief has read
            self._orders.send("restore", *map(packed, (self.get_weights(), self.get_slots())))
        self._orders.send("stream", seed, first_step)
        return super().stream(batches, seed, first_step)

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        self._orders.send("train", first_step, learning_rates.tolist())
        losses = super().train(stream, hparams, first_step, learning_rates)
        self._orders.forget()
        return losses

    def change_weights(self, weights: list[NDArray[Any]]) -> None:
        self._orders.send("change", packed(weights))
        self.set_weights(weights)


@contextmanager
def leading() -> Iterator[CommandChannel]:
    """However the chief ends, the others are told."""
    orders = CommandChannel()
    try:
        yield orders
    finally:
        with suppress(tf.errors.OpError):  # the job has fallen apart already
            orders.send("stop")


def follow(
    experiment: Experiment, join: Callable[[CommandChannel], tuple["Session", Prepared]]
) -> None:
    orders = CommandChannel()
    try:
        while (order := orders.receive())[0] != "stop":
            name, *values = order
            if name == "join":
                session, prepared = join(orders)
            elif name == "build":
                session.build(experiment, prepared, *values)
            elif name == "stage":
                stage = experiment.stages[values[0]]
                bench = session.bench_for(experiment, prepared, stage, _unpacked(values[1]))
                engine, batches = bench.engine, bench.feed.training()
            elif name == "restore":
                engine.set_weights(_unpacked(values[0]))
                engine.set_slots(_unpacked(values[1]))
            elif name == "change":
                engine.set_weights(_unpacked(values[0]))
            elif name == "stream":
                stream = engine.stream(batches, *values)
            else:
                engine.train(stream, stage.hparams, values[0], np.array(values[1]))
    except tf.errors.OpError as error:
        raise UserError(
            f"This job has lost one of its tasks: {first_line(error)}",
            "Start all its tasks again, and it resumes.",
        ) from error


def packed(arrays: list[NDArray[Any]]) -> str:
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def _unpacked(text: str) -> list[NDArray[Any]]:
    with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as stored:
        return [stored[name] for name in stored.files]
