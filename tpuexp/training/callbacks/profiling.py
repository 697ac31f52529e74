"""The callback of `trainer.profile`, which records a few train steps for TensorBoard's profiler."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.core.events import Notice, emit
from tpuexp.training.runtime import hold_stderr

_STEPS = 20


class Profiling(Callback):
    """Profiles the steps after the first, whose time goes to tracing. Call `close` at the end."""

    def __init__(self, folder: Path, *, on_jax: bool) -> None:
        self._folder, self._on_jax = folder, on_jax
        self._steps, self._is_open = 0, True
        self._trace, self._current_step = ExitStack(), ExitStack()

    def steps_until_due(self, step: int) -> int | None:
        return 1 if self._is_open else None

    def before_steps(self, run: TrainingRun) -> None:
        if not (self._is_open and self._steps):
            return
        if self._steps == 1:
            with hold_stderr():
                self._trace.enter_context(self._profiler())
        self._current_step.enter_context(self._step_annotation(run.step))

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        self._current_step.close()
        self._steps += 1
        if self._steps > _STEPS:
            self.close()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._current_step.close()
        with hold_stderr():
            self._trace.close()
        text = f"Profile of {self._steps - 1} steps: tensorboard --logdir {self._folder}"
        if self._steps < 2:
            text = "There is no profile: the stage had only its first step, which traces."
        emit(Notice(text, is_for_all_trials=False))

    def _profiler(self) -> AbstractContextManager[object]:
        profiler: AbstractContextManager[object]
        if self._on_jax:
            import jax

            profiler = jax.profiler.trace(str(self._folder))
        else:
            import tensorflow as tf

            profiler = tf.profiler.experimental.Profile(str(self._folder))
        return profiler

    def _step_annotation(self, step: int) -> AbstractContextManager[object]:
        annotation: AbstractContextManager[object]
        if self._on_jax:
            import jax

            annotation = jax.profiler.StepTraceAnnotation("train", step_num=step)
        else:
            import tensorflow as tf

            annotation = tf.profiler.experimental.Trace("train", step_num=step, _r=1)
        return annotation
