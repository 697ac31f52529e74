"""Follows a job from another process: through its files, and by asking its running trial."""

import time
from pathlib import Path
from typing import Any

from tpuexp.core.errors import UserError
from tpuexp.report.views import RunFacts, StudyFacts, studies_in
from tpuexp.runs.channel import Question, is_running
from tpuexp.runs.folder import Folder, kind_of
from tpuexp.runs.result import UNFINISHED

_MOST_RERUN = 20  # of the best trials, any may be training again on another seed


class Follower:
    def __init__(self, path: Path, trial: int | None = None) -> None:
        if not is_running(path):
            kind_of(path)  # or it is still preparing its data, and the folder is empty
        self.path, self._trial = path, trial
        self.probe = ""
        """The one to ask for, if any."""
        self.status: dict[str, Any] = {}
        self.menu: list[str] = []
        self.probed: dict[str, Any] = {}
        """The last answer to `probe`."""
        self._pending: tuple[str, Question] | None = None
        self._next_probe = self._asked_at = 0.0
        self.run: RunFacts | None = None
        self._has_run_here = False
        self.refresh()

    def refresh(self) -> None:
        self.is_running = is_running(self.path)
        self._has_run_here |= self.is_running
        folder = Folder(self.path)
        self.result = folder.read("result.json") if folder.is_started else {}
        is_sweep = folder.has_config and kind_of(self.path) == "sweep"
        self.studies: list[StudyFacts] = studies_in(self.path) if is_sweep else []
        path = self._shown_trial() if is_sweep else self.path
        if not (path and self.run and self.run.folder.path == path):
            self.status = {}
            self.close()
        self.run = RunFacts(path) if path and Folder(path).has_config else None

    @property
    def is_over(self) -> bool:
        """One that was killed before we looked cannot be told from one on another machine."""
        is_open = self.result.get("status", "interrupted") == "interrupted"
        is_open &= bool(self.studies) or self.result.get("reason", UNFINISHED) == UNFINISHED
        return not self.is_running and (self._has_run_here or not is_open)

    def choose(self, probe: str) -> None:
        self.probe, self.probed, self._next_probe = probe, {}, 0.0

    def ask(self, seconds: float) -> bool:
        """Wait so long for the job's answer, and say whether it came."""
        began = time.monotonic()
        try:
            if self.run and not self._pending:
                asked = self.probe if began >= self._next_probe else ""
                self._pending, self._asked_at = (
                    (asked, Question(self.run.folder.path, asked)),
                    began,
                )
            reply = self._pending[1].answer(seconds) if self._pending else None
        except OSError:
            reply, self.status = None, {}
            self.close()
        if not (reply and self._pending):
            return False
        if self._pending[0] and self._pending[0] == self.probe:
            now = time.monotonic()
            # Training stands still for a probe, so it is left nine tenths of the time.
            self.probed, self._next_probe = reply, now + max(9 * (now - self._asked_at), 3)
        self.status, self.menu = reply, reply["probes"]
        self.close()
        return True

    def probe_once(self, name: str) -> dict[str, Any]:
        self.choose(name)
        while not self.probed:
            if not self.ask(0.5):
                time.sleep(0.05)
                self.refresh()
            if not (self.probed or self.is_running or self.status or self._pending):
                raise UserError(
                    f"No job of yours is training in {self.path} on this machine.",
                    "A probe looks into a job while it runs.",
                )
        return self.probed

    def close(self) -> None:
        if self._pending:
            self._pending[1].close()
            self._pending = None

    def _shown_trial(self) -> Path | None:
        """One that runs, and the same for as long as it does; or else the best."""
        last, unended = self.run and self.run.folder.path, []
        for study in self.studies:
            settled = {t.number for t in study.trials if t.state != "interrupted"}
            settled -= {trial.number for trial in study.ranked[:_MOST_RERUN]}
            for number, seed in study.folder.started_runs():
                if number == self._trial or (self._trial is None and number not in settled):
                    result = (run := study.folder.trial(number, seed)).read_result()
                    unended += [run.path] * (not result or result.reason == UNFINISHED)
        if unended:
            return last if last in unended else unended[-1]
        if self.is_running and last:
            return last
        trials = ((study, trial) for study in self.studies for trial in study.ranked + study.trials)
        wanted = (
            s.folder.trial(t.number).path for s, t in trials if self._trial in (None, t.number)
        )
        return next(wanted, None)
