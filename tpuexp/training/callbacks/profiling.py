"""`trainer.profile`: a trace of a few train steps, for TensorBoard's profiler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.core.events import Notice, emit
from tpuexp.training.runtime import quietly

_STEPS = 20


class Profile:
    """It leaves out the first step, which traces. With no `folder` it does nothing."""

    def __init__(self, folder: Path | None, hardware: Hardware) -> None:
        self._folder, self._is_jax = folder, bool(hardware.jax_devices)
        self._steps = 0
        self._tracing = ExitStack()

    @property
    def is_due(self) -> bool:
        return self._folder is not None and self._steps <= _STEPS

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if self.is_due and self._steps == 1:
            with quietly():
                self._tracing.enter_context(self._profiler())
        with ExitStack() as stack:
            if self.is_due and self._steps:
                stack.enter_context(self._mark(step))
            yield
        self._steps += 1
        if not self.is_due:
            self.close()

    def close(self) -> None:
        if self._folder is None:
            return
        with quietly():
            self._tracing.close()
        text = f"Profile of {self._steps - 1} steps: tensorboard --logdir {self._folder}"
        if self._steps < 2:
            text = "There is no profile: the stage had only its first step, which traces."
        emit(Notice(text, is_for_all_trials=False))
        self._folder = None

    def _profiler(self) -> Any:
        if self._is_jax:
            import jax

            return jax.profiler.trace(str(self._folder))
        return tf.profiler.experimental.Profile(str(self._folder))

    def _mark(self, step: int) -> Any:
        if self._is_jax:
            import jax

            return jax.profiler.StepTraceAnnotation("train", step_num=step)
        return tf.profiler.experimental.Trace("train", step_num=step, _r=1)
