"""Decides whether a network's runs train together, and how many: by memory and measured gain."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.core.events import notify
from tpuexp.data.shards import Prepared
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.engines.base import is_device_full
from tpuexp.training.engines.stacked import Stacking
from tpuexp.training.engines.tf_convolutions import convolution_kernels
from tpuexp.training.packs import memory
from tpuexp.training.packs.batches import (
    KEPT_BYTES,
    DeviceBatches,
    Stream,
    bytes_of,
    even_share,
    joined,
)
from tpuexp.training.packs.request import PackRequest
from tpuexp.training.packs.stack import MemberState, Stack
from tpuexp.training.schedules import step_hparams
from tpuexp.typing import Array, Batch

# Fewer steps, of all the runs together, never win back the time of compiling.
_MIN_STEPS, _MIN_STEPS_OF_ONE_RUN = 2000, 10_000
_MAX_STEP_SECONDS = 0.025  # a slower step keeps the device busy by itself
_MIN_GAIN = 1.1
_MAX_STEPS_PER_CALL = 64
_MAX_BYTES_PER_CALL = 64 * 2**20
_COMPARED_STEPS, _TIMED_STEPS, _TIMINGS = 3, 8, 3

_CPU_MEMBERS = 16
_CPU_PARAMETERS = 32_000  # stacked members of more no longer fit a processor's cache
_XLA_MIN_STEPS = 20_000
_BOTH_WAYS_SECONDS = 10  # a pack that trains this long can afford to be timed with and without XLA


class Declined(Exception):
    """Its message says why the runs train one at a time."""


class Sizing:
    """Takes the same few steps alone and in a stack, and compares their losses and their times."""

    def __init__(
        self,
        model: CompiledModel,
        experiment: Experiment,
        data: Prepared,
        hardware: Hardware,
        request: PackRequest,
        batches: DeviceBatches,
    ) -> None:
        self._model, self._experiment, self._data = model, experiment, data
        self._hardware, self._request, self._batches = hardware, request, batches
        self._source = model.loaders.training()
        self._steps_of_run = experiment.hparams.total_epochs * self._source.steps_per_epoch
        network = model.objective.parts.train_model
        self._parameters = sum(math.prod(weight.shape) for weight in network.trainable_weights)
        self._convolves = bool(convolution_kernels(network))
        # The first trial's own values may diverge, or drop nothing and so hide other masks.
        hparams = replace(experiment.hparams, learning_rate=1e-3, warmup=0.0, weight_decay=1e-2)
        self._rows = step_hparams(hparams, _MAX_STEPS_PER_CALL, 0, _MAX_STEPS_PER_CALL)
        model.network.set_dropout(0.25)
        self._start = MemberState.of(model.engine.copy_of_state())

    def stack(self) -> Stack:
        is_auto, hardware = not self._request.is_forced, self._hardware
        needed = _MIN_STEPS if self._request.runs > 1 else _MIN_STEPS_OF_ONE_RUN
        planned = self._steps_of_run * self._request.runs
        if is_auto and planned < needed:
            raise Declined("the sweep is too short to gain from packing")
        if is_auto and hardware.kind == "cpu" and hardware.xla and self._convolves:
            raise Declined("XLA's loops convolve slowly on a CPU")
        width = self._width()
        losses, seconds_alone = self._alone()
        self._stream = Stream(self._source, self._experiment.seed, 0)
        self._first_batches = self._stream.read(_COMPARED_STEPS)
        self._stream.step = _COMPARED_STEPS
        stack = self._equal_stack(width, losses, xla=hardware.xla or self._starts_with_xla(width))
        members = min(stack.stacking.width, self._request.size)
        if is_auto:
            seconds = self._time(stack)
            # Which way is faster depends on the network: XLA fuses better, but draws more slowly.
            is_long = planned / members * seconds >= _BOTH_WAYS_SECONDS
            if is_long and self._may_add_xla and not hardware.xla:
                other = self._equal_stack(width, losses, xla=not stack.stacking.xla)
                if (other_seconds := self._time(other)) < seconds:
                    stack, seconds = other, other_seconds
            if (gain := seconds_alone * members / seconds) < _MIN_GAIN:
                raise Declined(f"a pack of {members} is only {gain:.2f} times as fast")
        if members > 1:
            notify(f"Pack: up to {members} runs train together in one step.")
        return stack

    def _width(self) -> int:
        """Return the number of places, which is the same on each device."""
        hardware, request, replicas = self._hardware, self._request, self._hardware.replicas
        size, examples = self._source.batch_size, self._data.examples["validation"]
        needed = memory.member_bytes(self._model, size, examples)
        fitting = memory.members_that_fit(needed, memory.device_bytes(hardware))
        per_device = math.ceil(request.size / request.graphs / replicas)
        if request.is_forced:
            return per_device * replicas
        if not fitting:
            raise Declined(memory.TOO_LARGE)
        if hardware.kind == "cpu":
            fitting = min(fitting, _CPU_MEMBERS if self._parameters <= _CPU_PARAMETERS else 1)
        return min(per_device, fitting) * replicas

    def _alone(self) -> tuple[Array, float]:
        """Return the first losses of a run that is alone, and the seconds of one of its steps."""
        engine = self._model.engine
        stream = engine.stream(self._source, self._experiment.seed, 0)
        first = engine.train(stream, self._rows[:1])  # which compiles
        began = time.perf_counter()
        losses = np.concatenate([first, engine.train(stream, self._rows[1:_COMPARED_STEPS])])
        seconds = (time.perf_counter() - began) / (_COMPARED_STEPS - 1)
        if self._request.is_forced:
            return losses, seconds
        if seconds <= 4 * _MAX_STEP_SECONDS:  # so few steps give only a rough time
            rows = self._rows[:_TIMED_STEPS]
            seconds = _quickest(lambda: engine.train(stream, rows)) / _TIMED_STEPS
        if seconds > _MAX_STEP_SECONDS:
            raise Declined("one of them keeps the device busy")
        return losses, seconds

    def _equal_stack(self, width: int, expected: Array, *, xla: bool) -> Stack:
        """Return a stack whose members have the expected losses, and that fits in memory."""
        stack, losses = self._stack(width, xla=xla), None
        while losses is None:
            try:
                losses = self._first_losses(stack)
            except Exception as error:
                if not (is_device_full(error) and stack.halve()):
                    raise
        tolerance = 1e-3 if self._hardware.precision == "float32" else 5e-2
        if np.allclose(losses, expected, rtol=tolerance, atol=0):
            return stack
        if xla and not self._hardware.xla:  # only uniform random numbers are the same under XLA
            return self._equal_stack(width, expected, xla=False)
        raise Declined("a stacked network does not compute what it does alone")

    @property
    def _may_add_xla(self) -> bool:
        return self._experiment.trainer.xla == "auto" and not self._convolves

    def _starts_with_xla(self, width: int) -> bool:
        """XLA takes seconds to compile. It draws slowly, but few numbers if members share them."""
        is_long = self._steps_of_run * self._request.runs >= _XLA_MIN_STEPS
        return self._may_add_xla and is_long and width > 1 and not self._needs_own_batches

    @property
    def _batch_bytes(self) -> int:
        return bytes_of(self._first_batches[0])

    @property
    def _keeps_batches(self) -> bool:
        return self._batch_bytes * self._steps_of_run * self._request.seeds <= KEPT_BYTES

    @property
    def _refills(self) -> bool:
        """A new member is epochs behind the others, so it needs batches that have been kept."""
        is_possible = self._keeps_batches and not self._experiment.problem.folds
        return self._request.ends_early and is_possible

    @property
    def _needs_own_batches(self) -> bool:
        return self._refills or self._request.seeds > 1

    def _stack(self, width: int, *, xla: bool) -> Stack:
        shares_batches = width == 1 or not self._needs_own_batches
        affordable = _MAX_BYTES_PER_CALL // (self._batch_bytes * (1 if shares_batches else width))
        steps = even_share(self._source.steps_per_epoch, min(affordable, _MAX_STEPS_PER_CALL))
        stacking = Stacking(width, shares_batches, xla)
        stack = Stack.of(self._model.engine, stacking, steps, self._hardware.replicas)
        stack.refills = self._refills
        return stack

    def _first_losses(self, stack: Stack) -> Array:
        """Return the losses of the first steps, with a row for each place."""
        self._members, losses = [self._start] * stack.stacking.width, []
        for step, batch in enumerate(self._first_batches):
            losses.append(self._train(stack, self._placed(stack, [batch]), self._rows[[step]]))
        evaluation = self._model.loaders.evaluation("validation")
        stack.score(self._members, self._batches.validation(evaluation, stack.steps.place_shared))
        return np.concatenate(losses, axis=1)

    def _time(self, stack: Stack) -> float:
        """Return the seconds of one step of the whole stack."""
        count, kept = stack.steps_per_call, self._placed(stack, self._first_batches[:1])

        def call() -> None:
            # Batches that are kept are read once, so their reading hardly counts.
            batches = kept if self._keeps_batches else self._placed(stack, self._stream.read(count))
            self._stream.step += count
            self._train(stack, batches, self._rows[:count])

        return _quickest(call) / count

    def _placed(self, stack: Stack, batches: list[Batch]) -> Batch:
        placed: Batch = stack.steps.place_shared(joined(np.stack, batches, stack.steps_per_call))
        return placed

    def _train(self, stack: Stack, batches: Batch, rows: Array) -> Array:
        width = len(self._members)
        results = stack.train(self._members, [batches] * width, [rows] * width)
        self._members = [state for state, _ in results]
        return np.array([losses for _, losses in results])


def _quickest(function: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
