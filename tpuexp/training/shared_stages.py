"""Lets the trials of a sweep share the early stages in which their hparams are the same."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.stages import Stage
from tpuexp.core import atomic
from tpuexp.data.cache import digest_of
from tpuexp.data.shards import Prepared
from tpuexp.training.checkpoints import Checkpoint, load_checkpoint, save_checkpoint

_STAGES_KEPT = 8  # a limit, since a searched key may give every trial a stage of its own
# The keys of a trainer that leave the weights as they are. Any other may not, as in a plugin's.
_SAME_RESULT = ("checkpoint_seconds", "cache_gb", "profile")


class SharedStages:
    """Stores the checkpoint at the end of each early stage. With no `folder` it shares nothing."""

    def __init__(
        self, folder: Path | None, experiment: Experiment, prepared: Prepared, hardware: Hardware
    ) -> None:
        self._folder, self._stages = folder, experiment.stages
        config = experiment.to_config()
        self._common_key = (
            *(config[key] for key in ("problem", "model", "seed")),
            prepared.digest,
            prepared.features.network_settings(),
            [entry.version for entry in (experiment.model, *prepared.features.all.values())],
            (hardware.description, hardware.precision, hardware.xla),
            {key: value for key, value in config["trainer"].items() if key not in _SAME_RESULT},
        )

    def load_furthest(self) -> Checkpoint | None:
        return next(filter(None, map(self.load, reversed(self._stages))), None)

    def load(self, stage: Stage) -> Checkpoint | None:
        if not self._folder or stage.is_last:
            return None
        path = self._folder / self._key(stage)
        with self._lock("index"):
            ended = load_checkpoint(path)
            if ended is None:
                return None
            path.touch()  # so that it counts as recently used
        # The time and the callbacks' state belong to the trial that trained the stage.
        return replace(ended, loop_state=replace(ended.loop_state, seconds=0.0), callbacks={})

    def save(self, stage: Stage, ended: Checkpoint) -> None:
        if not self._folder:
            return
        with self._lock("index"):
            save_checkpoint(self._folder / self._key(stage), ended)
            saved = (path for path in self._folder.iterdir() if path.is_dir())
            for old in sorted(saved, key=lambda path: path.stat().st_mtime)[:-_STAGES_KEPT]:
                atomic.remove(old)

    def lock(self, stage: Stage) -> AbstractContextManager[object]:
        """Make a second worker wait for the first, and then find the stage done."""
        return nullcontext() if stage.is_last else self._lock(self._key(stage))

    def _key(self, stage: Stage) -> str:
        so_far = self._stages[: stage.number + 1]
        recipe = [
            (
                each.name,
                asdict(each.hparams),
                each.hparams.create_optimizer().version,
                each.image_size,
            )
            for each in so_far
        ]
        return digest_of(self._common_key, recipe)

    def _lock(self, name: str) -> AbstractContextManager[object]:
        if not self._folder:
            return nullcontext()
        self._folder.mkdir(exist_ok=True)
        return FileLock(self._folder / f".{name}.lock")
