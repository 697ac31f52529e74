"""Saves and loads checkpoints, from which a run goes on exactly as if it had never stopped."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tpuexp.core import atomic, zip_files
from tpuexp.core.errors import UserError, first_line
from tpuexp.core.events import notify
from tpuexp.training.engines.hosts import Hosts
from tpuexp.training.state import INITIAL_LOSS_SCALE, LoopState
from tpuexp.typing import Array, JsonObject

FORMAT = 1
_CHECKPOINTS_KEPT = 2  # one to fall back on, if the newest is damaged


@dataclass(frozen=True)
class Checkpoint:
    loop_state: LoopState = field(default_factory=LoopState)
    weights: list[Array] = field(default_factory=list)
    """As `Engine.get_weights` returns them. There are none before a stage's first step."""
    optimizer_state: list[Array] = field(default_factory=list)
    loss_scale: float = INITIAL_LOSS_SCALE
    best_weights: list[Array] = field(default_factory=list)
    initial_weights: list[Array] = field(default_factory=list)
    """The whole network's weights, as the previous stage left them."""
    callbacks: JsonObject = field(default_factory=dict)
    """The state of each configured callback, by name."""

    @property
    def stage(self) -> int:
        return len(self.loop_state.earlier_stages)


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    atomic.remove_partial(folder)
    path = folder / f"step-{checkpoint.loop_state.total_steps:012d}.npz"
    with atomic.replacing(path) as scratch, scratch.open("wb") as file:
        _serialize(checkpoint, file)
    for old in _newest_first(folder)[_CHECKPOINTS_KEPT:]:
        old.unlink()


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that is not damaged. This never deletes one."""
    for file in _newest_first(folder):
        try:
            content = file.read_bytes()
        except OSError as error:  # this may be temporary, so it does not count as damage
            raise UserError(f"Cannot read the checkpoint {file}: {error.strerror}.") from error
        if zip_files.is_intact(content):
            return _deserialize(content, str(file))
        aside = file.replace(file.with_suffix(".damaged"))
        notify(
            f"The checkpoint {file} is damaged. It is set aside as {aside.name}, "
            "and the run goes back to before it.",
            warning=True,
        )
    return None


def broadcast_checkpoint(hosts: Hosts, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Return the primary host's checkpoint on every host, since only it may see the folder."""
    if hosts.count == 1:
        return checkpoint
    buffer = io.BytesIO()
    if checkpoint:
        _serialize(checkpoint, buffer)
    content = hosts.broadcast_bytes(buffer.getvalue())
    return _deserialize(content, "from host 0") if content else None


def _serialize(checkpoint: Checkpoint, file: BinaryIO) -> None:
    """Write an NPZ file. Its names, such as `slots` and `standing`, belong to the stored format."""
    groups = {
        "weights": checkpoint.weights,
        "slots": [*checkpoint.optimizer_state, np.array(checkpoint.loss_scale, np.float32)],
        "best_weights": checkpoint.best_weights,
        "carried": checkpoint.initial_weights,
    }
    header = {
        "format": FORMAT,
        "standing": asdict(checkpoint.loop_state),
        "callbacks": checkpoint.callbacks,
        "sizes": {name: len(group) for name, group in groups.items()},
    }
    arrays: dict[str, Any] = {"facts": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for name, group in groups.items():
        arrays |= {f"{name}_{index}": array for index, array in enumerate(group)}
    np.savez(file, **arrays)


def _deserialize(content: bytes, origin: str) -> Checkpoint:
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as stored:
            header = json.loads(stored["facts"].tobytes())
            if header["format"] > FORMAT:
                raise UserError(
                    f"The checkpoint {origin} has format {header['format']}, from a newer tpuexp.",
                    "Upgrade to resume it.",
                )
            groups = {
                name: [stored[f"{name}_{index}"] for index in range(size)]
                for name, size in header["sizes"].items()
            }
        *optimizer_state, loss_scale = groups["slots"] or [INITIAL_LOSS_SCALE]
        return Checkpoint(
            LoopState(**header["standing"]),
            weights=groups["weights"],
            optimizer_state=optimizer_state,
            loss_scale=float(loss_scale),
            best_weights=groups["best_weights"],
            initial_weights=groups["carried"],
            callbacks=header.get("callbacks", {}),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The checkpoint {origin} is intact, but not understood: {first_line(error)}",
            "Resume with the tpuexp that wrote it, or move it away to go back to before it.",
        ) from error


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.npz"), reverse=True)
