"""The TensorFlow engine: our own train step, since `Model.fit` goes wrong under `tf.distribute`.

Every hparam that does not change the graph enters the step as a tensor, so one trace serves all
the trials that share a network, an optimizer and a batch size.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpuexp.catalog.feature import Features, GeneratedFeature, Tensor
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.hparams import HParams
from tpuexp.data.batches import Batch
from tpuexp.training import optimizers
from tpuexp.training.engine import Arrays, Scored
from tpuexp.training.network import Views


def replica_id() -> Any:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context else 0


class Runner:
    """Runs a function of a batch on every replica, and gathers the results on the host."""

    def __init__(self, function: Callable[[Any], Any], hardware: Hardware, signature: Any = None):
        self._strategy = hardware.strategy
        self._function = _compiled(function, _needs_jit(hardware), signature)
        is_plain = self._strategy is tf.distribute.get_strategy()
        self._traced = self._function if is_plain else _compiled(self._on_replicas, False)

    def __call__(self, batch: Any) -> Any:
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), self._traced(batch))

    def _on_replicas(self, batch: Any) -> Any:
        strategy = self._strategy

        def share(context: Any) -> Any:
            count, own = context.num_replicas_in_sync, context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda tensor: tf.split(tensor, count)[own], batch)

        shares = strategy.experimental_distribute_values_from_function(share)
        results = strategy.experimental_local_results(strategy.run(self._function, (shares,)))
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *results)


class Scoring:
    """Runs a network in inference mode."""

    def __init__(self, views: Views, features: Features, hardware: Hardware) -> None:
        self._model, self._frozen, self._features = views.trained, views.frozen, features
        self._generating = views.generating
        self._runner = Runner(self._score, hardware)

    def score(self, batch: Batch) -> Scored:
        result = self._runner(batch)
        return Scored(result["scores"], result.get("losses"))

    def _boundary(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        frozen = {name: part(inputs[name], training=False) for name, part in self._frozen.items()}
        return [frozen.get(name, inputs[name]) for name in self._features.inputs]

    def _taught(self, batch: Batch, inputs: list[Tensor], *, training: bool) -> Any:
        outputs = self._features.outputs.items()
        fed = [
            batch["targets"][n] for n, feature in outputs if isinstance(feature, GeneratedFeature)
        ]
        return self._model([*inputs, *fed], training=training)

    def _losses(self, batch: Batch, scores: Any, smoothing: Tensor) -> dict[str, Tensor]:
        return {
            name: feature.loss(batch["targets"][name], scores[name], smoothing)
            for name, feature in self._features.outputs.items()
        }

    def _score(self, batch: Batch) -> dict[str, Any]:
        inputs = self._boundary(batch["inputs"])
        scores = (self._generating or self._model)(inputs, training=False)
        if "targets" not in batch:
            return {"scores": scores}
        taught = self._taught(batch, inputs, training=False) if self._generating else scores
        # Unsmoothed and unweighted, so that it compares across trials.
        losses, known = self._losses(batch, taught, tf.constant(0.0)), batch.get("known", {})
        total = tf.add_n([loss * known.get(name, 1.0) for name, loss in losses.items()])
        return {"scores": scores, "losses": total}


class TensorFlowEngine(Scoring):
    def __init__(self, views: Views, features: Features, hardware: Hardware) -> None:
        super().__init__(views, features, hardware)
        self._strategy = hardware.strategy
        self._weights = [variable.value for variable in views.trained.trainable_variables]
        with self._strategy.scope():
            self._slots = [
                [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in self._weights]
                for _ in range(2)
            ]
        if self._strategy.num_replicas_in_sync == 1:
            self._step = _compiled(self._one_step, _needs_jit(hardware))
        else:
            self._step = self._one_step  # XLA cannot hold the all-reduce of other strategies
        self._steps = tf.function(self._many_steps, autograph=False)

    def stream(self, dataset: Any) -> Any:
        return iter(self._strategy.experimental_distribute_dataset(dataset))

    def train(
        self, stream: Any, hparams: HParams, first_step: int, learning_rates: NDArray[Any]
    ) -> NDArray[Any]:
        knobs = [hparams.momentum, hparams.weight_decay, hparams.clip_norm or 0.0]
        table = np.empty((len(learning_rates), 6))
        table[:, 0], table[:, 1:4], table[:, 5] = learning_rates, knobs, hparams.label_smoothing
        table[:, 4] = first_step + 1 + np.arange(len(table))
        with np.errstate(over="ignore"):  # an absurd rate becomes infinite, and diverges
            rows = tf.constant(table.astype(np.float32))
        signature = tf.TensorSpec([None, 6]), hparams.optimizer
        steps = self._steps.get_concrete_function(stream, *signature)
        losses: NDArray[Any] = steps(stream, rows, hparams.optimizer).numpy()
        return losses

    def get_weights(self) -> Arrays:
        return [np.array(variable.numpy()) for variable in self._model.variables]

    def set_weights(self, weights: Arrays) -> None:
        for variable, value in zip(self._model.variables, weights, strict=True):
            variable.assign(value)

    def get_slots(self) -> Arrays:
        return [slot.numpy() for slot in tf.nest.flatten(self._slots)]

    def set_slots(self, slots: Arrays | None) -> None:
        for position, slot in enumerate(tf.nest.flatten(self._slots)):
            slot.assign(tf.zeros(slot.shape, slot.dtype) if slots is None else slots[position])

    def _many_steps(self, stream: Any, rows: Tensor, optimizer: str) -> Tensor:
        def body(index: Tensor, losses: Any) -> tuple[Tensor, Any]:
            loss = self._strategy.run(self._step, (next(stream), rows[index], optimizer))
            return index + 1, losses.write(index, self._strategy.reduce("SUM", loss, axis=None))

        count = tf.shape(rows)[0]
        start = (0, tf.TensorArray(tf.float32, count))
        _, losses = tf.while_loop(lambda i, _: i < count, body, start, parallel_iterations=1)
        return losses.stack()

    def _one_step(self, batch: Batch, row: Tensor, optimizer: str) -> Tensor:
        *settings, smoothing = tf.unstack(row)
        inputs = self._boundary(batch["inputs"])
        with tf.GradientTape() as tape:
            losses = self._losses(batch, self._taught(batch, inputs, training=True), smoothing)
            loss = tf.add_n([tf.reduce_sum(losses[n] * batch["weights"][n]) for n in losses])
            if self._model.losses:
                loss += tf.add_n(self._model.losses) / self._strategy.num_replicas_in_sync
        gradients = tape.gradient(loss, self._weights, unconnected_gradients="zero")
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if self._strategy.num_replicas_in_sync > 1:
            gradients = tf.distribute.get_replica_context().all_reduce("SUM", gradients)
        variables = list(zip(self._weights, *self._slots, strict=True))
        states = [optimizers.Slots(*map(tf.convert_to_tensor, group)) for group in variables]
        updated = optimizers.update(optimizer, states, gradients, optimizers.Settings(*settings))
        for group, state in zip(variables, updated, strict=True):
            for variable, value in zip(group, state, strict=True):
                variable.assign(value)
        return loss


def _needs_jit(hardware: Hardware) -> bool:
    return hardware.xla and hardware.kind != "tpu"  # TPUStrategy compiles whatever it runs


def _compiled(function: Callable[..., Any], xla: bool, signature: Any = None) -> Any:
    return tf.function(function, signature, jit_compile=xla, autograph=False)
