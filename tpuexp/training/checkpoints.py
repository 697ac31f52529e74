"""Where a run stands, saved so that it goes on exactly as if it had never stopped."""

import io
import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.training.engines.base import Arrays
from tpuexp.training.engines.hosts import Hosts

FORMAT = 1
_KEPT = 2  # one to fall back on, if the newest is damaged
_ARRAY_GROUPS = ("weights", "slots", "best_weights", "carried")


@dataclass
class LoopState:
    step: int = 0
    """Steps and epochs are counted within the stage."""
    epoch_loss: float = 0.0
    """The sum of the losses so far in the current epoch."""
    epochs: int = 0
    """Those that have been validated."""
    best_epoch: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    """A row for each epoch of every stage."""
    earlier_stages: list[dict[str, Any]] = field(default_factory=list)

    @property
    def earlier_steps(self) -> int:
        return sum(stage["steps"] for stage in self.earlier_stages)

    @property
    def earlier_epochs(self) -> int:
        return sum(stage["epochs"] for stage in self.earlier_stages)


@dataclass(frozen=True)
class Checkpoint:
    """Before a stage's first step it has no weights of its own."""

    standing: LoopState = field(default_factory=LoopState)
    weights: Arrays = field(default_factory=list)
    slots: Arrays = field(default_factory=list)
    best_weights: Arrays = field(default_factory=list)
    carried: Arrays = field(default_factory=list)
    """The whole network's weights, as the stage before left them."""

    @property
    def stage(self) -> int:
        return len(self.standing.earlier_stages)


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    atomic.remove_partial(folder)
    step = checkpoint.standing.earlier_steps + checkpoint.standing.step
    with atomic.replacing(folder / f"step-{step:012d}.npz") as scratch, scratch.open("wb") as file:
        write_checkpoint(file, checkpoint)
    for old in _newest_first(folder)[_KEPT:]:
        old.unlink()


def write_checkpoint(file: BinaryIO, checkpoint: Checkpoint) -> None:
    sizes = {group: len(getattr(checkpoint, group)) for group in _ARRAY_GROUPS}
    facts = {"format": FORMAT, "standing": asdict(checkpoint.standing), "sizes": sizes}
    arrays: dict[str, Any] = {
        f"{group}_{position}": array
        for group in _ARRAY_GROUPS
        for position, array in enumerate(getattr(checkpoint, group))
    }
    np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is not damaged. None is ever deleted here."""
    for file in _newest_first(folder):
        try:
            content = file.read_bytes()
        except OSError as error:  # this may pass, so it is not taken for damage
            raise UserError(f"Cannot read the checkpoint {file}: {error.strerror}.") from error
        if _is_intact(content):
            return checkpoint_from(content, str(file))
        aside = file.replace(file.with_suffix(".damaged"))
        notify(
            f"The checkpoint {file} is damaged. It is set aside as {aside.name}, "
            "and the run goes back to before it.",
            warning=True,
        )
    return None


def checkpoint_from(content: bytes, name: str) -> Checkpoint:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as stored:
            facts = json.loads(stored["facts"].tobytes())
            if facts["format"] > FORMAT:
                raise UserError(
                    f"The checkpoint {name} has format {facts['format']}, from a newer tpuexp.",
                    "Upgrade to resume it.",
                )
            groups = {
                group: [stored[f"{group}_{position}"] for position in range(size)]
                for group, size in facts["sizes"].items()
            }
        return Checkpoint(LoopState(**facts["standing"]), **groups)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The checkpoint {name} is intact, but not understood: {first_line(error)}",
            "Resume with the tpuexp that wrote it, or move it away to go back to before it.",
        ) from error


def of_first_host(hosts: Hosts, own: Checkpoint | None) -> Checkpoint | None:
    """The others may have no way to its folder."""
    if hosts.count == 1:
        return own
    file = io.BytesIO()
    if own:
        write_checkpoint(file, own)
    content = hosts.bytes_of_first(file.getvalue())
    return checkpoint_from(content, "from host 0") if content else None


def _is_intact(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return archive.testzip() is None
    except MemoryError:
        raise
    except Exception:  # what damage raises depends on where it is
        return False


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.npz"), reverse=True)
