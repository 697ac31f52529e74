"""The steps of a pack on JAX: `vmap` over each device's members, in a compiled loop."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuexp.training.engines.jax_convolutions import with_fast_convolutions
from tpuexp.training.engines.stacked import PureStep, Stacking, over_members, with_shared_seeds
from tpuexp.training.state import TrainState
from tpuexp.typing import Batch, Tensor

_SHARED, _BY_MEMBER = PartitionSpec(), PartitionSpec("members")


class JaxStackedSteps:
    def __init__(
        self,
        step: PureStep,
        score: Callable[[Sequence[Tensor], Batch], Tensor],
        is_seed: Sequence[bool],
        devices: Sequence[jax.Device],
        stacking: Stacking,
    ) -> None:
        self._step, self._score_one, self._devices = step, score, devices
        self._mesh = Mesh(np.array(devices), ("members",))
        self._shares_batches = stacking.shares_batches
        self._is_seed = [shared and stacking.shares_batches for shared in is_seed]
        batches = _SHARED if stacking.shares_batches else _BY_MEMBER
        self.compiled_steps = self._compile(self._steps, _BY_MEMBER, batches, _BY_MEMBER, _SHARED)
        self._compiled_scores = self._compile(self._scores, _BY_MEMBER, _SHARED)

    def place_members(self, arrays: Tensor) -> Tensor:
        return jax.device_put(arrays, NamedSharding(self._mesh, _BY_MEMBER))

    def place_shared(self, arrays: Tensor) -> Tensor:
        return jax.device_put(arrays, NamedSharding(self._mesh, _SHARED))

    def train(
        self, state: TrainState, batches: Sequence[Batch], rows: Tensor, count: int
    ) -> tuple[TrainState, Tensor]:
        given = batches[0]
        if not self._shares_batches:
            given = self.place_members(jax.tree.map(lambda *own: jax.numpy.stack(own), *batches))
        state, losses = self.compiled_steps(state, given, rows, np.int32(count))
        return state, losses

    def score(self, variables: Sequence[Tensor], batch: Batch) -> Tensor:
        return self._compiled_scores(list(variables), batch)

    def _compile(
        self, function: Callable[..., Tensor], *arguments: PartitionSpec
    ) -> jax.stages.Wrapped:
        on_each_device = jax.shard_map(
            with_fast_convolutions(function, self._devices),
            mesh=self._mesh,
            in_specs=arguments,
            out_specs=_BY_MEMBER,
            check_vma=False,
        )
        return jax.jit(on_each_device)

    def _steps(self, state: TrainState, batches: Batch, rows: Tensor, count: Tensor) -> Tensor:
        shared, own = (batches, ()) if self._shares_batches else ((), batches)

        def member_steps(member: Tensor) -> Tensor:
            own_state, own_batches, rows = member
            start = with_shared_seeds(own_state, state, self._is_seed)

            def body(index: Tensor, carried: Tensor) -> Tensor:
                batch = jax.tree.map(lambda values: values[index], own_batches or shared)
                state, loss = self._step(carried[0], batch, rows[index])
                return state, carried[1].at[index].set(loss)

            return jax.lax.fori_loop(0, count, body, (start, jax.numpy.zeros(len(rows))))

        return over_members(member_steps, (state, own, rows), _vmap)

    def _scores(self, variables: Sequence[Tensor], batch: Batch) -> Tensor:
        return over_members(lambda own: self._score_one(own, batch), variables, _vmap)


def _vmap(function: Callable[..., Tensor], stacked: Tensor) -> Tensor:
    return jax.vmap(function)(stacked)
