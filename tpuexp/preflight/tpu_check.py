"""Tells, on a machine with no TPU, whether an experiment will run on one."""

from collections.abc import Mapping
from dataclasses import replace

from tpuexp.catalog.trainer import Precision
from tpuexp.config.experiment import Experiment, check_batch_divides, with_capped_batches
from tpuexp.config.stages import Stage
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import Task, emit, notify
from tpuexp.core.extras import install_command
from tpuexp.preflight.installed import Installed
from tpuexp.preflight.offline import CheckRequest, Estimate, PackRoom, RehearsalResult, run_offline
from tpuexp.preflight.tpu_types import TpuType
from tpuexp.training.packs.request import MAX_PACK


class Preflight:
    def __init__(self, experiment: Experiment, tpu: TpuType) -> None:
        """Refuse whatever the config alone rules out."""
        self._experiment, self._tpu, trainer = experiment, tpu, experiment.trainer
        self._on_tensorflow = trainer.name != "jax" and tpu.generation.has_tensorflow
        if trainer.name not in ("auto", "tpu", "jax"):
            raise UserError(f"trainer={trainer.name} uses no TPU. Use auto, tpu or jax.")
        if trainer.name == "tpu" and not self._on_tensorflow:
            raise UserError(f"TensorFlow cannot drive a {tpu.name}. Use trainer=jax.")
        if trainer.precision == "float16":
            raise ConfigError("A TPU has bfloat16, and no float16.", key="trainer.precision")
        self._precision: Precision = "float32" if trainer.precision == "float32" else "bfloat16"
        self._replicas = trainer.devices or tpu.replicas
        # TensorFlow always uses all replicas, while JAX can use fewer.
        is_too_few = self._on_tensorflow and self._replicas < tpu.replicas
        if self._replicas > tpu.replicas or is_too_few:
            raise ConfigError(
                f"trainer.devices is {self._replicas}, but a {tpu.name} has {tpu.replicas}.",
                key="trainer.devices",
            )
        check_batch_divides(experiment, self._replicas)
        self._pack: PackRoom | None = None

    def run(self, examples: Mapping[str, int]) -> None:
        """Check each step that the run would compile. Its data must be in the cache by now."""
        notify(f"TPU: {self._tpu.describe()}")
        self._experiment = with_capped_batches(self._experiment, examples, self._replicas)
        check_batch_divides(self._experiment, self._replicas)  # a size that was `auto` is known now
        installed = Installed()
        has_compiler = installed.has_jax_for_tpu()
        uses_jax = has_compiler or (not self._on_tensorflow and bool(installed.version("jax")))
        config = self._experiment.to_config()
        request = CheckRequest(config, self._tpu, self._replicas, self._precision, has_compiler)
        for stage in self._experiment.stages:
            size = stage.hparams.examples_per_step
            _notify_stage(stage, f"Batch: {size}, {size // self._replicas} on each replica")
        if self._on_tensorflow or not uses_jax:
            self._rehearse(request)
        if uses_jax:
            for stage in self._experiment.stages:
                self._check_with_jax(stage, replace(request, stage=stage.number))
        if self._pack:
            notify(self._describe_pack(self._pack))
        if not has_compiler:
            ops = "" if self._on_tensorflow or uses_jax else "the ops on JAX, "
            notify(f"Skipped: {ops}memory and FLOPs, which need the TPU compiler.", warning=True)
            notify(f"To install it, on Linux: {install_command('tpu-compiler')}")

    def _rehearse(self, request: CheckRequest) -> None:
        module, name = "tpuexp.preflight.rehearsal.checking", "The rehearsal's process"
        with Task("Rehearsing on TPUStrategy"):
            result: RehearsalResult = run_offline(module, request, backend="tensorflow", name=name)
        self._pack = result.pack
        for notice in result.notices:
            emit(notice)
        notify(
            f"Rehearsed on a TPUStrategy of {result.cores} cores, with no chip: "
            f"{', '.join(result.steps)}."
        )
        kernel = "a TPU kernel" if result.has_tpu_kernels else "a kernel in XLA for the CPU"
        notify(f"Every op has {kernel} for its dtypes, and every result a static shape.")
        if result.is_lowered:
            notify("Each step lowers to XLA.")

    def _check_with_jax(self, stage: Stage, request: CheckRequest) -> None:
        tpu = self._tpu.name
        module, name = "tpuexp.preflight.tpu_compiler", "The TPU compiler's process"
        try:
            with Task(f"Compiling for a {tpu}" if request.has_libtpu else "Lowering on JAX"):
                result: Estimate = run_offline(module, request, backend="jax", name=name)
        except UserError as error:
            if not self._on_tensorflow:
                raise
            cause = " ".join(str(error).splitlines()[:2])
            notify(f"Skipped: memory and FLOPs, which come from JAX. {cause}", warning=True)
            return
        if result.too_large:
            raise self._too_large(stage, result)
        self._pack = self._pack or result.pack
        if result.gib is None:
            steps = ", ".join(result.steps)
            _notify_stage(stage, f"JAX lowers to XLA, with static shapes: {steps}")
            return
        _notify_stage(stage, f"The TPU compiler accepts the train step for a {tpu}.")
        _notify_stage(stage, f"Memory, an estimate: {self._memory(result.gib)}")
        if result.flops and result.flops > 0:
            gflops = _format_number(result.flops / 1e9)
            _notify_stage(stage, f"Work, an estimate: {gflops} GFLOPs per train step")

    def _describe_pack(self, room: PackRoom) -> str:
        has_hosts = self._tpu.is_pod and not self._on_tensorflow
        if reason := room.why_none or ("several hosts train each trial" if has_hosts else ""):
            return f"Packs: a sweep's trials train one at a time, since {reason}."
        on_chip, used = room.members * self._tpu.generation.replicas, room.members * self._replicas
        return (
            f"Packs, an estimate: {on_chip:,} trials fit on each chip, "
            f"and a sweep trains up to {min(used, MAX_PACK)} together."
        )

    def _too_large(self, stage: Stage, result: Estimate) -> ConfigError:
        size, key, name = stage.hparams.examples_per_step, stage.key("batch_size"), self._tpu.name
        lines = [f"The {result.too_large} does not fit a {name} with {key}={size}."]
        if result.gib:
            lines.append(f"The TPU compiler's estimate: {self._memory(result.gib)}.")
        if result.fitting_batch and result.fitting_gib:
            fitting = self._memory(result.fitting_gib)
            lines.append(f"{key}={result.fitting_batch} fits, with about {fitting}.")
            lines.append("To keep the batch, trainer.accumulate splits it into micro-batches.")
        else:
            lines.append("No batch fits. Take a smaller model or input, or a TPU with more memory.")
        return ConfigError(*lines, key=key)

    def _memory(self, gib: float) -> str:
        generation = self._tpu.generation
        used, room = gib * generation.replicas, generation.usable_gib * generation.replicas
        return f"{_format_number(used)} of {room:.2f} GiB on each chip"


def _notify_stage(stage: Stage, text: str) -> None:
    """Name the stage in each line, since the terminal drops lines that it has shown before."""
    notify(f"Stage {stage.name}. {text}" if stage.name else text)


def _format_number(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.2g}"
