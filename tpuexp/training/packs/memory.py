"""Estimates the memory of one member of a pack, from the shapes of its network."""

import math

import keras

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.data.shards import Prepared, values_per_example
from tpuexp.network.blocks import sorted_nodes
from tpuexp.training.compiled_model import CompiledModel

TOO_LARGE = "the network is too large to stack"
_BYTES = 4
_COPIES_OF_STATE = 3  # before a call, within its loop, and after it
_COPIES_OF_ACTIVATIONS = 3  # a layer's output, what it computes on the way, and its gradient
_CPU_BYTES = 2 * 2**30
_ACCELERATOR_BYTES = 8 * 2**30  # of the smallest TPU, since TensorFlow does not tell a device's
_SHARE_FOR_MEMBERS = 0.5  # the rest is for batches, and for what the estimate misses
_MAX_VALIDATION_VALUES = 128_000_000


def why_not_packed(model: CompiledModel, experiment: Experiment, data: Prepared) -> str:
    """Return why the runs of a model that is ready to train cannot be members, or else ""."""
    if len(experiment.stages) > 1:
        return "it trains in several stages"
    if experiment.hparams.prune.is_on:
        return "hparams.prune changes the weights between steps"
    if experiment.trainer.accumulate > 1:
        return "trainer.accumulate is for a model that fills the memory by itself"
    if experiment.trainer.profile:
        return "trainer.profile records the steps of one run"
    if data.features.generates:
        return "it generates sequences"
    if model.objective.parts.frozen:
        return "the output of its frozen blocks is not cached"
    validation = model.loaders.evaluation("validation").views
    values = sum(v.examples * values_per_example(v.features) for v in validation)
    return "its validation split is too large to keep" if values > _MAX_VALIDATION_VALUES else ""


def member_bytes(model: CompiledModel, batch_size: int, validation_examples: int) -> int:
    network = model.objective.parts.train_model
    state = [*network.variables, *model.engine.state.optimizer_state]
    outputs = (output for node in sorted_nodes(network) for output in node.outputs)
    activations = batch_size * sum(map(_values_of_example, outputs))
    scores = validation_examples * sum(map(_values_of_example, network.outputs))
    values = _COPIES_OF_STATE * sum(math.prod(tensor.shape) for tensor in state)
    return int(_BYTES * (values + _COPIES_OF_ACTIVATIONS * activations + scores))


def members_that_fit(member: int, device_bytes: float) -> int:
    return int(_SHARE_FOR_MEMBERS * device_bytes / member)


def device_bytes(hardware: Hardware) -> int:
    if hardware.kind == "cpu":
        return _CPU_BYTES // hardware.replicas
    known = hardware.jax_devices and hardware.jax_devices[0].memory_stats()
    return int(known.get("bytes_limit", _ACCELERATOR_BYTES)) if known else _ACCELERATOR_BYTES


def _values_of_example(tensor: keras.KerasTensor) -> int:
    return math.prod(size or 1 for size in tensor.shape)
