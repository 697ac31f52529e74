"""The errors that a user is shown, and helpers to word them."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TypeGuard

_LISTED_CHARACTERS = 560  # seven lines of a terminal
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A mistake in config, data or set-up. Each argument is a line: what is wrong, what to do."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class JobError(Exception):
    """A job was cut off, through no mistake of the user's. Each argument is a line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class ConfigError(UserError):
    """A wrong value or combination of values. In a sweep, it makes a trial infeasible."""

    def __init__(self, *lines: str, key: str | None = None) -> None:
        super().__init__(*lines)
        self.key = key

    @classmethod
    def unknown(
        cls, what: str, name: str, known: Iterable[str], key: str | None = None
    ) -> "ConfigError":
        """Return the error for a name that is not among `known`, suggesting the nearest."""
        options = sorted(known)
        match = nearest(name, options)
        guess = f" Did you mean {match}?" if match else ""
        listing = f"Known: {as_many_as_fit(options) or 'none'}."
        return cls(f"Unknown {what} '{name}'.{guess}", listing, key=key)


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_lower_case = {option.lower(): option for option in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    return by_lower_case[matches[0]] if matches else None


def some(names: Sequence[str], limit: int = 5) -> str:
    """List the first few names, and say how many more there are."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def as_many_as_fit(names: Sequence[str]) -> str:
    """List the names. If they would fill a screen, list the first, and say how to see the rest."""
    lengths = accumulate(len(name) + len(", ") for name in names)
    count = max(sum(length <= _LISTED_CHARACTERS for length in lengths), 1)
    if count >= len(names) or os.environ.get("HYDRA_FULL_ERROR") == "1":
        return ", ".join(names)
    return f"{some(names, count)}, which HYDRA_FULL_ERROR=1 lists"


def first_line(error: BaseException, limit: int = 300) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__


def split_password(url: str) -> tuple[str, str | None]:
    """Return a database URL without its password, and the password. It may hold any character."""
    password = None
    # A colon before a port and a path is no password, whatever follows it.
    if match := re.fullmatch(r"(.*?://[^:/]*):(?!\d+/[^@]*\?)(.*)(@[^@]*)", url, re.DOTALL):
        url, password = match[1] + match[3], match[2]
    while match := re.fullmatch(r"(.*?[?&])password=([^&]*)&?(.*)", url, re.DOTALL):
        url, password = (match[1] + match[3]).rstrip("?&"), match[2]
    return url, password


def is_database_url(value: object) -> TypeGuard[str]:
    """Tell whether a config value is a URL that may hold a password."""
    return isinstance(value, str) and bool(re.match(r"['\"]?postgres[\w+]*://", value))


def without_passwords(text: str) -> str:
    return re.sub(r"postgres[\w+]*://\S+", lambda url: split_password(url[0])[0], text)


def without_control_codes(text: str) -> str:
    """Spell out the characters that a terminal would obey, except for tabs and line breaks."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def disk_full(error: BaseException) -> UserError | None:
    """Return the message for `error`, if it or its cause says that a disk is full."""
    cause: BaseException | None = error
    while cause is not None:
        code = cause.errno if isinstance(cause, OSError) else None
        # SQLite and HDF5 report it in words only.
        words = ("database or disk is full", "No space left on device")
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or any(w in str(cause) for w in words):
            where = getattr(cause, "filename", None)
            return UserError(
                f"The disk is full: cannot write {where}." if where else "The disk is full.",
                "What had finished is intact. Free some space and run the same command again.",
                "TPUEXP_CACHE moves the cache to another disk, and out= the results.",
            )
        cause = cause.__cause__ or cause.__context__
    return None
