"""Chooses the hardware and the precision with which a trained run predicts."""

from tpuexp.catalog.lookup import find
from tpuexp.catalog.trainer import Hardware, Trainer
from tpuexp.config.experiment import entry_from_config
from tpuexp.core.errors import ConfigError
from tpuexp.core.events import notify
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject

_FOR_TRAINING_ONLY = ("precision", "accumulate", "checkpoint_seconds", "cache_gb", "profile")


def trainer_for(run: RunFolder, chosen: JsonObject | None = None) -> Trainer:
    """Return the trainer to predict with. `chosen` holds the user's trainer name and keys.

    A run may be copied to any machine, so its own trainer is reused only if that was the CPU.
    """
    config = {"name": "cpu" if run.experiment().trainer.name == "cpu" else "auto", **(chosen or {})}
    if config["name"] in ("multi_worker", "parameter_server"):
        raise ConfigError(
            f"trainer={config['name']} only trains. Use auto, cpu, gpu, mirrored, tpu or jax."
        )
    for key in config.keys() & _FOR_TRAINING_ONLY:
        raise ConfigError(f"trainer.{key} only applies to training. Leave it out.")
    trainer: Trainer = entry_from_config("trainer", config)
    if trainer.host_group():  # one host of a slice cannot open its chips without the others
        if trainer.name != "auto":
            raise ConfigError("Prediction runs on one machine, not several hosts. Use trainer=cpu.")
        notify("This is one host of a TPU slice, so predictions run on its CPU.", warning=True)
        return trainer_for(run, {"name": "cpu"})
    return trainer


def serving_trainer(name: str) -> Trainer:
    """Return a single-device trainer, since batches come in any size. It imports TensorFlow."""
    import tensorflow as tf

    if name == "auto":
        name = "gpu" if tf.config.list_physical_devices("GPU") else "cpu"
    trainer: Trainer = find("trainer", name)()
    return trainer


def needs_float32(run: RunFolder, hardware: Hardware) -> bool:
    """Half precision is slow on most CPUs, and a TPU has no float16."""
    is_float16 = run.experiment().trainer.precision == "float16"
    return hardware.kind == "cpu" or (hardware.kind == "tpu" and is_float16)
