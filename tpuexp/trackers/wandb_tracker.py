"""Sends runs to Weights & Biases. It cannot be asked offline, so a file records what was sent."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import wandb

from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.redaction import without_secrets
from tpuexp.runs.folder import Folder
from tpuexp.runs.result import FORMAT
from tpuexp.trackers.tracked_runs import RUNNING, TrackedRun

_MAX_OPEN_RUNS = 8  # each has threads and connections, so further trials are sent when they end
_MAX_TAG_LENGTH = 64
_EXIT_CODES = {"complete": 0, "pruned": 0, "interrupted": 255}
_STATE_FILE = "wandb.json"
_SETTINGS = {
    "init_timeout": 20,
    "finish_timeout": 600,
    "finish_timeout_raises": True,
    # These would describe the process that sends, and not the one that trains.
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class WandbTracker:
    def __init__(self, folder_id: str, state_folder: Path) -> None:
        self._folder_id, self._file = folder_id, state_folder / _STATE_FILE
        self._settings = settings = wandb.setup().settings
        if settings.mode == "disabled":
            raise UserError("W&B is turned off, by WANDB_MODE=disabled or `wandb disabled`.")
        self._project = settings.project or "tpuexp"
        self._is_offline = settings.mode in ("offline", "dryrun")
        store = settings.wandb_dir if self._is_offline else without_secrets(settings.base_url)
        self._state = Folder(state_folder).read(_STATE_FILE) or {"format": FORMAT}
        self._sent = self._state.setdefault(f"{store} {settings.entity}/{self._project}", {})
        self._open: dict[str, tuple[wandb.Run, int]] = {}
        """Each open run, with the last epoch that it has."""
        self.location = f"offline, in {store}" if self._is_offline else f"project {self._project}"

    def send(self, runs: Iterable[TrackedRun]) -> None:
        for run in runs:
            if run.state != RUNNING:
                self._send_ended(run)
            # Nobody watches an offline run, and one that is written whole survives a kill.
            elif run.key in self._open or not (
                self._is_offline or len(self._open) >= _MAX_OPEN_RUNS
            ):
                self._update(run)

    def close(self) -> None:
        wandb.teardown(exit_code=_EXIT_CODES["interrupted"])

    def _send_ended(self, run: TrackedRun) -> None:
        sent = self._sent.get(run.key, {})
        content = _digest(
            [run.config, run.tags, run.facts, run.scores, run.file_digests, len(run.epochs)]
        )
        if sent.get("content") == content and run.key not in self._open:
            return
        remote = self._update(run)
        new_files = dict(run.file_digests.items() - sent.get("files", {}).items())
        if "report" in new_files:
            remote.summary["report"] = wandb.Html(run.report(), inject=False, data_is_not_path=True)
        if "model" in new_files:
            with run.model_folder() as folder:
                remote.log_artifact(folder, name=f"model-{remote.id}", type="model")
        _, epoch = self._open.pop(run.key)
        remote.finish(_EXIT_CODES.get(run.state, 1))
        self._sent[run.key] = {"content": content, "epoch": epoch, "files": run.file_digests}
        atomic.write_json(self._file, self._state)

    def _update(self, run: TrackedRun) -> wandb.Run:
        remote, last = self._open.get(run.key) or self._resume(run)
        for epoch in run.epochs:
            if epoch.number > last:
                remote.log(epoch.values, step=epoch.number, commit=True)
                last = epoch.number
        self._open[run.key] = remote, last
        remote.config.update(run.config, allow_val_change=True)  # type: ignore[no-untyped-call]
        facts = {key: value for key, value in run.facts.items() if value or key == "reason"}
        remote.summary.update(run.scores | facts)
        return remote

    def _resume(self, run: TrackedRun) -> tuple[wandb.Run, int]:
        """Open the run, which is created if it is new, and return it with its last epoch."""
        sweep = f"{run.root.name}-{self._folder_id[:6]}" if run.root.kind == "sweep" else None
        remote = wandb.init(
            id=_digest([self._folder_id, run.key]),
            resume="allow",
            reinit="create_new",
            project=self._project,
            name=run.name,
            group=self._settings.run_group or sweep,
            job_type=run.kind,
            tags=[*(self._settings.run_tags or ()), *(tag[:_MAX_TAG_LENGTH] for tag in run.tags)],
            config=run.config,
            allow_val_change=True,
            settings=_SETTINGS,
        )
        if remote.url and not run.parent:
            self.location = without_secrets(remote.url)
        return remote, max(self._sent.get(run.key, {}).get("epoch", 0), remote.step - 1)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
