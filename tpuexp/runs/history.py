"""Writes a run's record as it trains: `metrics.jsonl`, TensorBoard events and `train.log`."""

import io
import json
import time
from collections.abc import Sequence
from datetime import datetime

from tpuexp.config.overrides import format_value
from tpuexp.core import atomic
from tpuexp.core.errors import without_control_codes
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject


class History:
    """Writes each epoch's row. `rows` are the epochs that a resumed run has already finished.

    `params` are the columns of TensorBoard's HParams dashboard.
    """

    def __init__(self, folder: RunFolder, rows: Sequence[JsonObject], params: JsonObject) -> None:
        self._epochs = len(rows)
        self._folder = folder
        self._metrics = folder.path / "metrics.jsonl"
        self._events = folder.tensorboard / "events.out.tfevents.0.tpuexp"
        self._events.parent.mkdir(exist_ok=True)
        # Written anew, since a killed run may have got past its last checkpoint.
        atomic.write_text(self._metrics, "".join(map(_json_line, rows)))
        with atomic.replacing(self._events) as scratch:
            start = [{"file_version": "brain.Event:2"}, _session_start(folder, params)]
            scratch.write_bytes(_framed([*start, *map(_event, rows)]))

    def add(self, row: JsonObject) -> None:
        self._epochs += 1
        with self._metrics.open("a", encoding="utf-8") as lines:
            lines.write(_json_line(row))
        self._append_event(_event(row))
        values = ", ".join(f"{name} {value:.5g}" for name, value in scalars(row).items())
        log(self._folder, f"epoch {row['epoch']}: {values}")

    def end(self, metric: str, value: float) -> None:
        """Record the best value, since the HParams dashboard shows only a curve's last one."""
        summary = {"value": [{"tag": f"result/{metric}", "simple_value": value}]}
        self._append_event({"wall_time": time.time(), "step": self._epochs, "summary": summary})

    def _append_event(self, event: JsonObject) -> None:
        with self._events.open("ab") as events:
            events.write(_framed([event]))


def log(folder: RunFolder, text: str) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {without_control_codes(text)}\n")


def _json_line(row: JsonObject) -> str:
    return json.dumps(row) + "\n"


def scalars(row: JsonObject) -> dict[str, float]:
    """Return an epoch's numbers by their names in TensorBoard, such as `validation/loss`."""
    values = {"learning_rate": row["learning_rate"]}
    for split in ("train", "validation"):
        values |= {f"{split}/{name}": value for name, value in row[split].items()}
    return values


def _event(row: JsonObject) -> JsonObject:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars(row).items()]
    return {"wall_time": row["time"], "step": row["epoch"], "summary": {"value": values}}


def _session_start(folder: RunFolder, params: JsonObject) -> JsonObject:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    plain = {
        k: v if isinstance(v, int | float | str) else format_value(v) for k, v in params.items()
    }
    # Sessions of one name are averaged, as a trial's further seeds should be.
    parts = folder.path.parts[:-2] if folder.path.parent.name == "seeds" else folder.path.parts
    is_in_study = parts[-4:-3] == ("studies",)  # as in studies/NAME/trials/3
    name = "/".join(parts[-4:] if is_in_study else parts[-2:])
    summary = Summary.FromString(hparams_pb(plain, trial_id=name).SerializeToString())
    return {"wall_time": time.time(), "summary": summary}


def _framed(events: list[JsonObject]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event as TensorBoardEvent
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(TensorBoardEvent(**event).SerializeToString())
    return buffer.getvalue()
