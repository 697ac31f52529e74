"""What a run's numbers suggest, each with overrides to paste."""

from dataclasses import dataclass

from tpuexp.config.experiment import Experiment
from tpuexp.runs.result import RunResult

_STARVED_SHARE = 0.25
_STARVED_SECONDS = 2.0


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str
    overrides: tuple[str, ...]


def starved_input(experiment: Experiment, result: RunResult) -> Advice | None:
    waited, computed = result.time.get("input", 0.0), result.time.get("computing", 0.0)
    if waited < max(_STARVED_SECONDS, _STARVED_SHARE * (waited + computed)):
        return None
    hparams = experiment.hparams
    costly = [key for key in ("crop", "rotation", "color") if getattr(hparams.augment, key)]
    if costly and hparams.unfreeze != "all" and not (hparams.fixed_views or hparams.augment.mixes):
        cure, overrides = "Fixed views can be cached", ["hparams.augment.views=4"]
    elif costly:
        cure, overrides = "Augmentation costs most", [f"hparams.augment.{key}=0" for key in costly]
    else:
        cure, overrides = (
            "Larger batches read faster",
            [f"hparams.batch_size={4 * hparams.batch_size}"],
        )
    share = waited / (waited + computed)
    text = f"Input starves the device, which waited for {share:.0%} of the training time. "
    return Advice("starved input", f"{text}More CPU cores would help. {cure}:", tuple(overrides))
