"""Monitors a job from another process, by reading its files and querying its running trial."""

import time
from pathlib import Path

from tpuexp.core.errors import UserError
from tpuexp.report.views import RunView, load_studies
from tpuexp.runs.channel import Question, is_running
from tpuexp.runs.folder import Folder, kind_of
from tpuexp.runs.result import UNFINISHED
from tpuexp.typing import JsonObject

_MAX_RERUN_TRIALS = 20  # any of this many best trials may be training again with another seed


class JobMonitor:
    """The state that `tpuexp watch` shows. `refresh` reads the files; `ask` queries the job."""

    def __init__(self, path: Path, trial: int | None = None) -> None:
        if not is_running(path):  # a job's folder is empty while it prepares its data
            kind_of(path)  # raises unless it is a run or a sweep
        self.path, self._trial = path, trial
        self.probe = ""
        """The name of the probe to request, if any."""
        self.status: JsonObject = {}
        self.probe_names: list[str] = []
        self.probe_reply: JsonObject = {}
        self._pending: tuple[str, Question] | None = None
        self._next_probe = self._asked_at = 0.0
        self.run: RunView | None = None
        self._has_run_here = False
        self.refresh()

    def refresh(self) -> None:
        self.is_running = is_running(self.path)
        self._has_run_here |= self.is_running
        folder = Folder(self.path)
        self.result = folder.read("result.json") if folder.is_started else {}
        self.studies = load_studies(self.path)
        path = self._shown_trial() if self.studies else self.path
        if not (path and self.run and self.run.folder.path == path):
            self.status = {}
            self.close()
        self.run = RunView(path) if path and Folder(path).has_config else None

    @property
    def is_over(self) -> bool:
        """Whether the job has ended. An unfinished one may be running on another machine."""
        is_interrupted = self.result.get("status", "interrupted") == "interrupted"
        has_reason = not self.studies and self.result.get("reason", UNFINISHED) != UNFINISHED
        return not self.is_running and (self._has_run_here or has_reason or not is_interrupted)

    def choose(self, probe: str) -> None:
        self.probe, self.probe_reply, self._next_probe = probe, {}, 0.0

    def ask(self, seconds: float) -> bool:
        """Query the job, wait up to `seconds`, and return whether it replied."""
        began = time.monotonic()
        try:
            if self.run and not self._pending:
                asked = self.probe if began >= self._next_probe else ""
                self._pending = asked, Question(self.run.folder.path, asked)
                self._asked_at = began
            reply = self._pending[1].answer(seconds) if self._pending else None
        except OSError:
            reply, self.status = None, {}
            self.close()
        if not (reply and self._pending):
            return False
        if self._pending[0] and self._pending[0] == self.probe:
            now = time.monotonic()
            # Training pauses for a probe, so probes get at most a tenth of the time.
            self.probe_reply, self._next_probe = reply, now + max(9 * (now - self._asked_at), 3)
        self.status, self.probe_names = reply, reply["probes"]
        self.close()
        return True

    def probe_once(self, name: str) -> JsonObject:
        self.choose(name)
        while not self.probe_reply:
            if not self.ask(0.5):
                time.sleep(0.05)
                self.refresh()
            if not (self.probe_reply or self.is_running or self.status or self._pending):
                raise UserError(
                    f"No job of yours is training in {self.path} on this machine.",
                    "A probe works only while the job is running.",
                )
        return self.probe_reply

    def close(self) -> None:
        if self._pending:
            self._pending[1].close()
            self._pending = None

    def _shown_trial(self) -> Path | None:
        """Pick a running trial and stay with it until it ends. If none runs, pick the best."""
        last, running = self.run and self.run.folder.path, []
        for study in self.studies:
            finished = {t.number for t in study.trials if t.state != "interrupted"}
            finished -= {trial.number for trial in study.ranked[:_MAX_RERUN_TRIALS]}
            for number, seed in study.folder.started_runs():
                if number == self._trial or (self._trial is None and number not in finished):
                    run = study.folder.trial(number, seed)
                    result = run.read_result()
                    if not result or result.reason == UNFINISHED:
                        running.append(run.path)
        if running:
            return last if last in running else running[-1]
        if self.is_running and last:
            return last
        for study in self.studies:
            for trial in study.ranked + study.trials:
                if self._trial in (None, trial.number):
                    return study.folder.trial(trial.number).path
        return None
