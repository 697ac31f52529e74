"""Keeps a stack for each graph, or the finding that its runs train one at a time."""

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.core.context import timed
from tpuexp.core.errors import first_line
from tpuexp.core.events import Notice, emit
from tpuexp.data.shards import Prepared
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.packs import memory
from tpuexp.training.packs.batches import DeviceBatches
from tpuexp.training.packs.request import PackRequest
from tpuexp.training.packs.sizing import Declined, Sizing
from tpuexp.training.packs.stack import Stack


class Stacks:
    """Makes a stack for each graph when it is first needed, and keeps it with its network."""

    request: PackRequest

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self.batches = hardware, DeviceBatches()

    def has_tried(self, model: CompiledModel, experiment: Experiment, data: Prepared) -> bool:
        return self._key(experiment, data) in model.stacks

    def get(self, model: CompiledModel, experiment: Experiment, data: Prepared) -> Stack | None:
        """The model must be ready to train the `sized` experiment, and is left that way."""
        if (key := self._key(experiment, data)) not in model.stacks:
            with timed("tracing"):
                model.stacks[key] = self._make(model, experiment, data)
        return model.stacks[key]

    def _key(self, experiment: Experiment, data: Prepared) -> str:
        own = experiment.hparams
        optimizer = own.optimizer, own.optimizer_options, own.averages_weights
        batches = data.key, data.fold, own.batch_size, own.augment, own.test_flips
        is_weighted = own.augment.mixes and own.class_weights != "none"
        others = own.prune.is_on, experiment.trainer, self.request
        return repr((optimizer, batches, is_weighted, others))

    def _make(self, model: CompiledModel, experiment: Experiment, data: Prepared) -> Stack | None:
        engine, state = model.engine, model.engine.copy_of_state()
        weights = engine.get_weights()
        try:
            if reason := memory.why_not_packed(model, experiment, data):
                raise Declined(reason)
            return Sizing(
                model, experiment, data, self._hardware, self.request, self.batches
            ).stack()
        except Exception as error:  # a plugin's layer may not be one that can be vectorized
            reason = str(error)
            if not isinstance(error, Declined):
                reason = f"stacking fails with {type(error).__name__}: {first_line(error)}"
            text, is_forced = f"Trials train one at a time, since {reason}.", self.request.is_forced
            emit(Notice(text, warning=is_forced, is_for_all_trials=is_forced))
            return None
        finally:
            model.network.set_dropout(experiment.hparams.dropout)
            engine.restore(weights, state.optimizer_state, float(state.loss_scale))
