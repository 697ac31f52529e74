"""Estimates memory and FLOPs by compiling the JAX steps for a TPU that is not attached."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import jax
import tensorflow as tf
from jax.experimental.topologies import get_topology_desc

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import FLIPS
from tpuexp.config.stages import Stage
from tpuexp.core.errors import UserError
from tpuexp.data.batches import EvaluationBatches, TrainingBatches
from tpuexp.data.prepare import prepare
from tpuexp.data.shards import Prepared
from tpuexp.data.views import View, count_views
from tpuexp.network.step_inputs import transform_inputs
from tpuexp.preflight.offline import CheckRequest, Estimate
from tpuexp.preflight.pack_room import pack_room
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.preflight.uncompilable import BACKBONE, EVAL, TRAIN, Uncompilable
from tpuexp.training.engines.jax_engine import JaxEngine, JaxRunner
from tpuexp.training.frozen_outputs import BATCH_PER_REPLICA
from tpuexp.training.session import Session
from tpuexp.typing import Inputs, JsonObject

_GIB = 2**30
_UNITS = {"M": 2**-10, "G": 1, "T": 2**10}
Specs = dict[str, Any]
"""A batch with a `tf.TensorSpec` in place of each tensor."""


def check(request: CheckRequest, scratch: Path) -> Estimate:
    return _Compiler(request).estimate()


@dataclass(frozen=True)
class ForwardPass:
    """A function of a batch that changes no weights."""

    function: Callable[..., object]
    batch: Specs


class Steps:
    """The steps that a JAX run would compile, built from shapes alone: no example is read."""

    def __init__(
        self, hardware: Hardware, experiment: Experiment, prepared: Prepared, stage: Stage
    ) -> None:
        session = Session(hardware)
        session.build(experiment, prepared, stage.number)
        self.model = session.start_stage(experiment, prepared, stage)
        self._features, hparams = self.model.network.features, stage.hparams
        split = replace(prepared.splits["train"], image_size=stage.image_size)
        # If the output of frozen blocks is cached, the step starts from it and not from images.
        is_cached = not self.model.objective.parts.frozen
        self._cached = self.model.network.frozen if is_cached else {}
        batches = TrainingBatches(split, 2, hparams.augment, {}, count_views(hparams), in_step=True)
        self._training = batches.dataset(0).element_spec
        self._scored = [
            EvaluationBatches(split, 2, View(axes), in_step=True).element_spec
            for axes in FLIPS[hparams.test_flips]
        ]

    def training_batch(self, rows: int) -> Specs:
        return _with_rows(self._after_frozen(self._training), rows)

    def passes(self, rows: int, replicas: int) -> dict[str, ForwardPass]:
        batch, *others = map(self._after_frozen, self._scored)
        if others:
            batch["flipped"] = [other["inputs"] for other in others]
        passes = {EVAL: ForwardPass(self.model.objective.score, _with_rows(batch, rows))}
        if self._cached:
            inputs = {name: self._training["inputs"][name] for name in self._cached}
            passes[BACKBONE] = ForwardPass(
                self._frozen, _with_rows(inputs, BATCH_PER_REPLICA * replicas)
            )
        return passes

    def _frozen(self, inputs: Inputs) -> Inputs:
        inputs = transform_inputs(inputs, self._features)
        return {name: part(inputs[name], training=False) for name, part in self._cached.items()}

    def _after_frozen(self, batch: Specs) -> Specs:
        outputs = {name: tf.TensorSpec(part.output.shape) for name, part in self._cached.items()}
        return batch | {"inputs": batch["inputs"] | outputs}


def _with_rows(specs: Specs, rows: int) -> Specs:
    return dict(
        tf.nest.map_structure(lambda s: tf.TensorSpec([rows, *s.shape[1:]], s.dtype), specs)
    )


class _TooLarge(Exception):
    def __init__(self, step: str, gib: float | None) -> None:
        self.step, self.gib = step, gib


class _Compiler:
    def __init__(self, request: CheckRequest) -> None:
        self._request, self._tpu = request, request.tpu
        self._experiment = experiment = Experiment.from_config(request.config)
        self._prepared = prepared = prepare(experiment)
        self._stage = experiment.stages[request.stage]
        cpus = jax.devices("cpu")[:1]
        hardware = Hardware(
            "cpu", "CPU", None, xla=True, precision=request.precision, jax_devices=cpus
        )
        try:
            self._steps = Steps(hardware, experiment, prepared, self._stage)
        except UserError:
            raise
        except Exception as error:  # a layer that is written in TensorFlow
            raise Uncompilable.of("model, on JAX,", error) from error
        self._devices = _devices(self._tpu)[: request.replicas] if request.has_libtpu else cpus

    def estimate(self) -> Estimate:
        """Measure the configured batch. If it does not fit, search for a smaller one that does."""
        replicas, micro_batches = self._request.replicas, self._experiment.trainer.accumulate
        rows = self._stage.hparams.examples_per_step // replicas
        try:
            room = pack_room(self._request, self._steps.model, self._prepared)
            return replace(self._measure(rows), pack=room)
        except _TooLarge as error:
            first = error
        last = first
        while rows > micro_batches and last.step != BACKBONE:  # its batch size is fixed
            # Memory is nearly proportional to the batch. Try powers of two, as a TPU pads others.
            share = min(self._tpu.generation.usable_gib / last.gib, 0.99) if last.gib else 0.25
            likely_to_fit = max(rows / micro_batches * share, 1)
            rows = micro_batches * 2 ** int(math.log2(likely_to_fit))
            try:
                fitting = self._measure(rows)
            except _TooLarge as error:
                last = error
            else:
                return Estimate(
                    gib=first.gib,
                    too_large=first.step,
                    fitting_batch=rows * replicas,
                    fitting_gib=fitting.gib,
                )
        return Estimate(gib=first.gib, too_large=last.step)

    def _measure(self, rows: int) -> Estimate:
        """Compile with `rows` per replica, for one machine, whose memory use is that of a pod's."""
        count, micro_batches = len(self._devices), self._experiment.trainer.accumulate
        passes = self._steps.passes(rows * count, count)
        # An eval step needs less memory than a train step, unless it generates or has more rows.
        generates = self._steps.model.objective.parts.generation_model is not None
        is_eval_small = micro_batches == 1 and not generates
        sizes, flops = [], None
        for name in (TRAIN, *passes):
            try:
                lowered = self._lower(passes.get(name), rows * count)
                if not self._request.has_libtpu or (name == EVAL and is_eval_small):
                    continue
                program = lowered.compile()
            except Exception as error:  # a plugin's layer may raise anything
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise _TooLarge(name, _needed_gib(str(error))) from error
                raise Uncompilable.of(f"{name}, on JAX,", error) from error
            sizes.append(_gib(program.memory_analysis()))
            if sizes[-1] > self._tpu.generation.usable_gib:
                raise _TooLarge(name, sizes[-1])
            if name == TRAIN:  # XLA counts for one replica, and a loop's body once
                repeats = self._request.replicas * micro_batches
                flops = program.cost_analysis().get("flops", 0) * repeats
        return Estimate(gib=max(sizes, default=None), steps=(TRAIN, *passes), flops=flops)

    def _lower(self, forward: ForwardPass | None, rows: int) -> jax.stages.Lowered:
        model = self._steps.model
        batch = jax.tree.map(
            lambda spec: jax.ShapeDtypeStruct(tuple(spec.shape), spec.dtype.as_numpy_dtype),
            forward.batch if forward else self._steps.training_batch(rows),
        )
        if forward is None:
            return cast(JaxEngine, model.engine).lower(self._devices, batch)
        variables = (*model.network.full_model.variables, *model.objective.variables)
        distinct = list({id(variable): variable for variable in variables}.values())
        hardware = Hardware("tpu", self._tpu.name, None, jax_devices=self._devices)
        return JaxRunner(forward.function, hardware, distinct).lower(batch)


def _devices(tpu: TpuType) -> list[jax.Device]:
    """Describe the devices of one machine of this type."""
    name = tpu.generation.name
    shape = {1: "1x1", 8: "2x4"}.get(tpu.chips, "2x2") if tpu.generation.cores == 1 else "2x2"
    options: JsonObject = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    if name in ("v4", "v5p", "tpu7x"):
        shape += "x1"
    if tpu.generation.cores > tpu.generation.replicas:
        options["chip_config_name"] = "megacore"
    return list(get_topology_desc(f"{name}:{shape}", "tpu", **options).devices)


def _gib(memory: "jax.stages.CompiledMemoryStats") -> float:
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return float(held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes) / _GIB


def _needed_gib(message: str) -> float | None:
    if match := re.search(r"(?:temporaries \(|Used )([\d.]+)([MGT])\b", message):
        return float(match[1]) * _UNITS[match[2]]
    match = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(match[1]) / _GIB if match else None
