import io
import os
import pty
import re
import subprocess

import pytest

from tpuexp.core.events import Notice, Progress
from tpuexp.report import progress
from tpuexp.report.terminal import Terminal

from commands import COMMAND, QUICK, finish, result_of, start

pytestmark = pytest.mark.forks


def test_markup_and_control_codes_in_users_text_stay_text():
    terminal = Terminal(output := io.StringIO())
    terminal(Notice("[bold]a[/x] :smile: \x1b]0;title\x07"))
    terminal.table(["[red]h"], [["[/]\x1b[2J"]])
    assert output.getvalue().splitlines() == [
        "[bold]a[/x] :smile: \\x1b]0;title\\x07",
        "[red]h",
        "[/]\\x1b[2J",
    ]


def test_the_time_left_follows_the_pace_after_a_slow_first_step(monkeypatch):
    lines = []
    shown = progress.ProgressLines(lines.append)
    for now, done in ((0, 0), (100, 1), (110, 2), (120, 3)):
        monkeypatch.setattr(progress.time, "monotonic", lambda now=now: now)
        shown.show(Progress("Sweep", done, 9, "trials"))
    assert lines[-1] == "Sweep: 3/9 trials, ETA 1m00s"


@pytest.mark.slow
def test_a_terminal_gets_live_bars_with_an_eta(own_cache):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "search.trials=3", "-m"],
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "100"},
    )
    os.close(theirs)
    screen = b""
    try:
        while block := os.read(ours, 65536):
            screen += block
    except OSError:  # the other end has closed
        os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.decode())
    assert process.wait() == 0
    assert "Preparing" in text and "Leaderboard" in text
    assert re.search(r"Sweep .*━.* trials, best accuracy [\d.]+, ETA", text)
    assert re.search(r"Trial \d .*━.* steps, epoch \d+/15, ETA", text)


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_the_run():
    process = start(*QUICK, "out=run")
    process.stdout.close()
    process.stdout = None
    assert finish(process).succeeded().err == ""
    assert result_of("run")["status"] == "complete"
