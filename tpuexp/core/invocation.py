"""Describes how a job was started: by which command, when, by whom and at which git commit."""

import getpass
import shlex
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from tpuexp.core.redaction import argument_without_secrets
from tpuexp.typing import JsonObject

_GIT_STATUS = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
_GIT_SECONDS = 10


class Invocation:
    """One start of a command. Git is asked once, and only if a folder records the start."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = list(arguments)
        self._date = datetime.now(UTC)

    @cached_property
    def record(self) -> JsonObject:
        return {
            "date": self._date.isoformat(timespec="milliseconds"),
            "command": shlex.join(["tpuexp", *map(argument_without_secrets, self._arguments)]),
            "directory": str(Path.cwd()),
            "user": current_user(),
            **_git_state(),
        }


def current_user() -> str:
    """Return NAME@HOST."""
    name = ""
    with suppress(KeyError, OSError):  # a container's user may have no name
        name = getpass.getuser()
    return f"{name}@{socket.gethostname()}"


def _git_state() -> JsonObject:
    """Return the working directory's commit, and whether any tracked file differs from it."""
    lines: list[str] = []
    with suppress(OSError, subprocess.SubprocessError):  # there is no git, or no repository
        lines = subprocess.check_output(
            _GIT_STATUS.split(),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_SECONDS,
            errors="replace",
        ).splitlines()
    heads = (line.split()[-1] for line in lines if line.startswith("# branch.oid "))
    commit = next((head for head in heads if head != "(initial)"), None)
    is_dirty = any(not line.startswith("#") for line in lines)
    return {"commit": commit, "dirty": is_dirty if commit else None}
