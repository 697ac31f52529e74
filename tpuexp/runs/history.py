"""A run's record as it trains: `metrics.jsonl`, TensorBoard events and `train.log`."""

import io
import json
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from tpuexp.config.overrides import format_value
from tpuexp.core import atomic
from tpuexp.core.events import EpochEnded, Event, Notice
from tpuexp.runs.run_folder import RunFolder


class History:
    """A listener. `rows` are the epochs that a resumed run has behind it.

    `params` are the columns of TensorBoard's HParams dashboard.
    """

    def __init__(
        self, folder: RunFolder, rows: list[dict[str, Any]], params: Mapping[str, Any]
    ) -> None:
        self.rows = rows
        self._folder = folder
        self._metrics = folder.path / "metrics.jsonl"
        self._events = folder.tensorboard / "events.out.tfevents.0.tpuexp"
        self._events.parent.mkdir(exist_ok=True)
        # Written anew, since a killed run may have got past its last checkpoint.
        atomic.write_text(self._metrics, "".join(map(_json_line, rows)))
        with atomic.replacing(self._events) as scratch:
            start = [{"file_version": "brain.Event:2"}, _session_start(folder, params)]
            scratch.write_bytes(_framed([*start, *map(_event, rows)]))

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            log(self._folder, event.text)
        elif isinstance(event, EpochEnded):
            self._add(event)

    def end(self, metric: str, value: float) -> None:
        """The dashboard shows a curve's last value, and what counts is its best."""
        summary = {"value": [{"tag": f"result/{metric}", "simple_value": value}]}
        with self._events.open("ab") as events:
            end = {"wall_time": time.time(), "step": len(self.rows), "summary": summary}
            events.write(_framed([end]))

    def _add(self, ended: EpochEnded) -> None:
        row = {
            "epoch": len(self.rows) + 1,
            **({"stage": ended.stage} if ended.stage else {}),
            "step": ended.step,
            "time": time.time(),
            "seconds": ended.seconds,
            "learning_rate": ended.learning_rate,
            "train": {"loss": ended.train_loss},
            "validation": ended.validation,
        }
        self.rows.append(row)
        with self._metrics.open("a", encoding="utf-8") as lines:
            lines.write(_json_line(row))
        with self._events.open("ab") as events:
            events.write(_framed([_event(row)]))
        scalars = ", ".join(f"{name} {value:.5g}" for name, value in _scalars(row))
        log(self._folder, f"epoch {row['epoch']}: {scalars}")


def log(folder: RunFolder, text: str) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}\n")


def _json_line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"


def _scalars(row: dict[str, Any]) -> Iterator[tuple[str, float]]:
    yield "learning_rate", row["learning_rate"]
    for split in ("train", "validation"):
        yield from ((f"{split}/{name}", value) for name, value in row[split].items())


def _event(row: dict[str, Any]) -> dict[str, Any]:
    values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(row)]
    return {"wall_time": row["time"], "step": row["epoch"], "summary": {"value": values}}


def _session_start(folder: RunFolder, params: Mapping[str, Any]) -> dict[str, Any]:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    plain = {
        k: v if isinstance(v, int | float | str) else format_value(v) for k, v in params.items()
    }
    # Sessions of one name are averaged, as a trial's further seeds should be.
    parts = folder.path.parts[:-2] if folder.path.parent.name == "seeds" else folder.path.parts
    name = "/".join(parts[-4 if parts[-4:-3] == ("studies",) else -2 :])
    summary = Summary.FromString(hparams_pb(plain, trial_id=name).SerializeToString())
    return {"wall_time": time.time(), "summary": summary}


def _framed(events: list[dict[str, Any]]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event as TensorBoardEvent
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(TensorBoardEvent(**event).SerializeToString())
    return buffer.getvalue()
