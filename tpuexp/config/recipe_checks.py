"""What a stage's hparams ask of each other, and of the prepared data."""

from pathlib import Path

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.config.hparams import HParams
from tpuexp.config.stages import Stage
from tpuexp.core.errors import ConfigError


def check_recipe(stage: Stage, features: Features) -> None:
    _check_mixing(stage.hparams, features)
    _check_class_weights(stage.hparams, features)
    _check_pictures(stage, features)
    _check_pruning(stage.hparams)
    for metric in stage.hparams.goal if isinstance(stage.hparams.goal, dict) else ():
        if metric not in features.directions():
            raise ConfigError.unknown("metric", metric, features.directions(), "hparams.goal")


def check_initial_weights(hparams: HParams) -> None:
    file = Path(hparams.initial_weights or "")
    if hparams.initial_weights and not (file.is_file() and file.suffix == ".keras"):
        raise ConfigError(
            f"hparams.initial_weights: {hparams.initial_weights} is not a .keras file here.",
            "Give a run's model.keras.",
            key="hparams.initial_weights",
        )


def _check_pruning(hparams: HParams) -> None:
    prune = hparams.prune
    if prune.pattern == "two_of_four" and prune.sparsity not in (0, 0.5):
        raise ConfigError(
            f"Two of every four weights are a sparsity of 0.5, not {prune.sparsity:g}.",
            key="hparams.prune.sparsity",
        )
    if prune.start > prune.end:
        raise ConfigError("hparams.prune.start lies after its end.", key="hparams.prune.start")


def _check_mixing(hparams: HParams, features: Features) -> None:
    if hparams.augment.mixes and len(features.inputs) > 1:
        raise ConfigError("mixup and cutmix need a problem with one input.", key="hparams.augment")
    if hparams.augment.mixes and any(f.dtype != "float32" for f in features.outputs.values()):
        raise ConfigError("mixup and cutmix cannot blend tokens.", key="hparams.augment")


def _check_class_weights(hparams: HParams, features: Features) -> None:
    weights = hparams.class_weights
    classes = [name for output in features.outputs.values() for name in output.class_names()]
    if weights != "none" and not classes:
        raise ConfigError("No output has classes to weigh.", key="hparams.class_weights")
    for name in weights if isinstance(weights, dict) else ():
        if name not in classes:
            raise ConfigError.unknown("class", name, classes, "hparams.class_weights")


def _check_pictures(stage: Stage, features: Features) -> None:
    sides = [feature.shape[0] for feature in features.inputs.values() if feature.is_picture]
    is_generating = any(isinstance(f, GeneratedFeature) for f in features.outputs.values())
    if stage.hparams.test_flips != "none" and (is_generating or not sides):
        why = "generated tokens cannot be averaged" if sides else "no input is an image"
        raise ConfigError(
            f"Test-time flips do not suit this problem: {why}.",
            "Set hparams.test_flips=none.",
            key="hparams.test_flips",
        )
    if stage.image_size and stage.image_size > max(sides, default=0):
        have = f"images of {max(sides)} pixels" if sides else "no images"
        raise ConfigError(
            f"A stage cannot train at {stage.image_size} pixels: the problem has {have}.",
            "The last stage has the problem's own size, and earlier ones may be smaller.",
            key="hparams.image_size",
        )
