"""Runs the callbacks that `trainer.callbacks` names, and keeps their faults from ending a run."""

import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.typing import JsonObject

Result = TypeVar("Result")


class ConfiguredCallbacks(Callback):
    """Passes each call on to the user's callbacks. One that raises is reported and turned off."""

    def __init__(self, callbacks: Sequence[Callback], log: Callable[[str], None]) -> None:
        self._active = {callback.name: callback for callback in callbacks}
        self._log = log
        self._states: JsonObject = {}
        self._has_started = False

    def on_start(self, run: TrainingRun) -> None:
        if not self._has_started:  # the loop calls it for every stage
            self._call_each(lambda callback: callback.on_start(run))
            self._has_started = True

    def before_steps(self, run: TrainingRun) -> None:
        self._call_each(lambda callback: callback.before_steps(run))

    def on_steps(self, run: TrainingRun, losses: Sequence[float]) -> None:
        self._call_each(lambda callback: callback.on_steps(run, losses))

    def on_epoch(self, run: TrainingRun, metrics: Mapping[str, float]) -> None:
        self._call_each(lambda callback: callback.on_epoch(run, metrics))

    def on_end(self, run: TrainingRun, result: JsonObject) -> None:
        if self._has_started:
            self._call_each(lambda callback: callback.on_end(run, result))

    def steps_until_due(self, step: int) -> int | None:
        limits = self._call_each(lambda callback: int(callback.steps_until_due(step) or 0))
        return min((limit for limit in limits.values() if limit > 0), default=None)

    def state(self) -> JsonObject:
        """Return each callback's state by name. One that is turned off keeps its last state."""
        # The round trip blames the callback, and not the checkpoint, for what JSON cannot hold.
        self._states |= self._call_each(lambda callback: json.loads(json.dumps(callback.state())))
        return dict(self._states)

    def restore(self, state: JsonObject) -> None:
        def restore_one(callback: Callback) -> None:
            if state.get(callback.name):
                callback.restore(state[callback.name])

        self._states = dict(state)
        self._call_each(restore_one)

    def _call_each(self, method: Callable[[Callback], Result]) -> dict[str, Result]:
        results = {}
        for name, callback in list(self._active.items()):
            try:
                results[name] = method(callback)
            except Exception as error:  # a broken logger must not cost a paid run
                if isinstance(error, UserError) and not self._has_started:
                    raise  # nothing has been trained yet, so the user can fix it at no cost
                del self._active[name]
                self._log(traceback.format_exc())
                notify(
                    f"The callback {name} failed, and is turned off for the rest of this run. "
                    f"{type(error).__name__}: {first_line(error)}",
                    warning=True,
                )
        return results
