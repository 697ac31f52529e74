"""Where a sweep's trials leave the end of a stage, for those whose recipes are the same so far."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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

_KEPT = 8  # a searched key may give every trial a stage of its own


class SharedStages:
    def __init__(
        self, folder: Path | None, experiment: Experiment, prepared: Prepared, hardware: Hardware
    ) -> None:
        """With no `folder`, nothing is shared."""
        self._folder, self._stages = folder, experiment.stages
        config = experiment.to_config()
        self._common = (
            *(config[key] for key in ("problem", "model", "seed")),
            prepared.digest,
            prepared.features.network_settings(),
            (hardware.description, hardware.precision, hardware.xla),
        )

    def furthest(self) -> Checkpoint | None:
        return next(filter(None, map(self.end_of, reversed(self._stages))), None)

    def end_of(self, stage: Stage) -> Checkpoint | None:
        if not self._folder or stage.is_last:
            return None
        with self._lock("shelf"):
            ended = load_checkpoint(place := self._folder / self._key(stage))
            if ended is None:
                return None
            place.touch()
        return replace(ended, standing=replace(ended.standing, seconds=0.0))

    @contextmanager
    def alone_in(self, stage: Stage) -> Iterator[None]:
        """A second worker waits for the first, and then finds the stage done."""
        is_shared = self._folder and not stage.is_last
        with self._lock(self._key(stage)) if is_shared else nullcontext():
            yield

    def keep(self, stage: Stage, ended: Checkpoint) -> None:
        if self._folder:
            with self._lock("shelf"):
                save_checkpoint(self._folder / self._key(stage), ended)
                places = (path for path in self._folder.iterdir() if path.is_dir())
                for old in sorted(places, key=lambda path: path.stat().st_mtime)[:-_KEPT]:
                    atomic.remove(old)

    def _key(self, stage: Stage) -> str:
        so_far = self._stages[: stage.number + 1]
        return digest_of(self._common, [(s.name, asdict(s.hparams), s.image_size) for s in so_far])

    def _lock(self, name: str) -> FileLock:
        assert self._folder
        self._folder.mkdir(exist_ok=True)
        return FileLock(self._folder / f".{name}.lock")
