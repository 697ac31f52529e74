"""Where a run stands, saved so that it goes on exactly as if it had never stopped."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpuexp import atomic
from tpuexp.errors import UserError
from tpuexp.events import notify
from tpuexp.training.engine import Arrays

FORMAT = 1
_KEPT = 2  # one to fall back on, if the newest is damaged
_ARRAY_GROUPS = ("weights", "slots", "best_weights")


@dataclass
class Standing:
    step: int = 0
    epoch_loss: float = 0.0
    """The sum of the losses so far in the current epoch."""
    epochs: int = 0
    """Those that have been validated."""
    best_epoch: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    standing: Standing
    weights: Arrays
    slots: Arrays
    best_weights: Arrays


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    folder.mkdir(exist_ok=True)
    atomic.remove_partial(folder)
    sizes = {group: len(getattr(checkpoint, group)) for group in _ARRAY_GROUPS}
    facts = {"format": FORMAT, "standing": asdict(checkpoint.standing), "sizes": sizes}
    arrays: dict[str, Any] = {
        f"{group}_{position}": array
        for group in _ARRAY_GROUPS
        for position, array in enumerate(getattr(checkpoint, group))
    }
    with atomic.replacing(folder / f"step-{checkpoint.standing.step:012d}.npz") as scratch:
        np.savez(scratch, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    for old in _newest_first(folder)[_KEPT:]:
        old.unlink()


def load_checkpoint(folder: Path) -> Checkpoint | None:
    for file in _newest_first(folder):
        try:
            content = file.read_bytes()
        except OSError as error:  # this may pass, so it is not taken for damage
            raise UserError(f"Cannot read the checkpoint {file}: {error.strerror}.") from error
        try:
            return _parse(content)
        except Exception:  # what damage raises depends on where it is
            notify(f"The checkpoint {file} is damaged; going back to before it.", warning=True)
            file.unlink()
    return None


def _parse(content: bytes) -> Checkpoint:
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        if stored.zip.testzip() is not None:
            raise ValueError("checksum mismatch")
        facts = json.loads(stored["facts"].tobytes())
        groups = {
            group: [stored[f"{group}_{position}"] for position in range(size)]
            for group, size in facts["sizes"].items()
        }
    return Checkpoint(Standing(**facts["standing"]), **groups)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.npz"), reverse=True)
