"""Estimates how many of a sweep's trials fit on a TPU together."""

from tpuexp.config.experiment import Experiment
from tpuexp.data.shards import Prepared
from tpuexp.preflight.offline import CheckRequest, PackRoom
from tpuexp.training.compiled_model import CompiledModel
from tpuexp.training.packs import memory


def pack_room(request: CheckRequest, model: CompiledModel, data: Prepared) -> PackRoom:
    """The model may have been made ready for fewer examples, and smaller batches."""
    experiment = Experiment.from_config(request.config)
    if reason := memory.why_not_packed(model, experiment, data):
        return PackRoom(0, reason)
    size = experiment.hparams.examples_per_step
    needed = memory.member_bytes(model, size, data.examples["validation"])
    members = memory.members_that_fit(needed, request.tpu.generation.usable_gib * 2**30)
    return PackRoom(members, "" if members else memory.TOO_LARGE)
