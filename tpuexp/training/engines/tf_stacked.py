"""The steps of a pack on TensorFlow: `tf.vectorized_map` over each device's members, in a loop."""

from collections.abc import Callable, Sequence
from functools import partial

import keras
import tensorflow as tf

from tpuexp.catalog.optimizer import StepHParams
from tpuexp.catalog.trainer import Hardware
from tpuexp.network.step_inputs import transform_batch
from tpuexp.training.engines.stacked import PureStep, Stacking, over_members, with_shared_seeds
from tpuexp.training.engines.tf_draws import drawing_as_alone
from tpuexp.training.engines.tf_replicas import run_on_replicas
from tpuexp.training.objective import Objective
from tpuexp.training.state import TrainState
from tpuexp.typing import Batch, Tensor

# It loops over the members for an op that it cannot vectorize.
_vectorized_map = partial(tf.vectorized_map, warn=False)


class TensorFlowStackedSteps:
    def __init__(
        self,
        step: PureStep,
        score: Callable[[Sequence[Tensor], Batch], Tensor],
        is_seed: Sequence[bool],
        model: keras.Model,
        hardware: Hardware,
        stacking: Stacking,
    ) -> None:
        self._step, self._score_one, self._model = step, score, model
        self._hardware, self._stacking = hardware, stacking
        self._is_seed = [shared and stacking.shares_batches for shared in is_seed]
        self._compiled_steps = self._compile(self._steps, xla=stacking.xla)
        self._compiled_scores = self._compile(self._scores, xla=hardware.xla)

    def place_members(self, arrays: Tensor) -> Tensor:
        return tf.nest.map_structure(tf.constant, arrays)

    place_shared = place_members

    def train(
        self, state: TrainState, batches: Sequence[Batch], rows: Tensor, count: int
    ) -> tuple[TrainState, Tensor]:
        shared: Tensor = batches[0]
        own: Tensor = ()
        if not self._stacking.shares_batches:
            shared, own = (), tf.nest.map_structure(lambda *each: tf.stack(each), *batches)
        members = state, own, tf.constant(rows)
        state, losses = self._compiled_steps(members, (shared, tf.constant(count)))
        return state, losses

    def score(self, variables: Sequence[Tensor], batch: Batch) -> Tensor:
        return self._compiled_scores(list(variables), batch)

    def _compile(self, function: Callable[..., Tensor], *, xla: bool) -> Callable[..., Tensor]:
        """Compile a function of the members' own values, and of those that they share."""
        hardware = self._hardware
        is_tpu = hardware.kind == "tpu"  # TPUStrategy compiles whatever it runs

        def as_if_alone(members: Tensor, shared: Tensor) -> Tensor:
            with drawing_as_alone(self._model, hardware, xla=xla):
                return function(members, shared)

        traced = tf.function(as_if_alone, jit_compile=(xla and not is_tpu) or None, autograph=False)

        def spread(members: Tensor, shared: Tensor) -> Tensor:
            return run_on_replicas(lambda own: traced(own, shared), hardware.strategy, members)

        is_spread = is_tpu or hardware.replicas > 1
        compiled: Callable[..., Tensor] = (
            tf.function(spread, autograph=False) if is_spread else traced
        )
        return compiled

    def _steps(self, members: Tensor, common: Tensor) -> Tensor:
        (state, own, rows), (shared, count) = members, common

        def body(index: Tensor, state: TrainState, losses: Tensor) -> Tensor:
            batch = tf.nest.map_structure(lambda values: values[index], shared)
            stacked = (
                state,
                *tf.nest.map_structure(lambda v: tf.gather(v, index, axis=1), (own, rows)),
            )

            def step(member: Tensor) -> Tensor:
                own_state = with_shared_seeds(member[0], state, self._is_seed)
                return self._step(own_state, member[1] or batch, member[2])

            after, loss = over_members(step, stacked, _vectorized_map)
            after = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, state)
            is_now = tf.range(losses.shape[1]) == index
            return index + 1, after, tf.where(is_now, tf.reshape(loss, (-1, 1)), losses)

        start = 0, state, tf.zeros(rows.shape[:2])
        return tf.while_loop(lambda index, *_: index < count, body, start)[1:]

    def _scores(self, variables: Sequence[Tensor], batch: Batch) -> Tensor:
        return over_members(lambda own: self._score_one(own, batch), variables, _vectorized_map)


def pure_gradients(
    objective: Objective,
    weights: list[keras.Variable],
    others: list[keras.Variable],
    is_float16: bool,
    state: TrainState,
    batch: Batch,
    hparams: StepHParams,
) -> tuple[TrainState, Tensor, list[Tensor]]:
    """Return what a `GradientFunction` does, with the state's values in place of the variables."""
    batch = transform_batch(batch, objective.features)
    values = list(zip(weights + others, state.weights + state.non_trainable, strict=True))
    with tf.GradientTape() as tape, keras.StatelessScope(values, collect_losses=True) as scope:
        tape.watch(state.weights)
        inputs = objective.apply_frozen(batch["inputs"])
        loss = objective.training_loss(batch, inputs, hparams.label_smoothing, 1)
        scaled = loss * state.loss_scale if is_float16 else loss
    gradients = tape.gradient(scaled, state.weights, unconnected_gradients="zero")
    state = state._replace(non_trainable=list(map(scope.get_current_value, others)))
    return state, loss, list(map(tf.convert_to_tensor, gradients))
