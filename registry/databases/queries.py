"""What is asked of a database: where it is, the SQL, and which columns and order are needed."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from tpuexp import ConfigError, UserError

from ..tables.names import match_columns

DATABASES = {
    "sqlite": re.compile(r"sqlite3?://"),
    "postgres": re.compile(r"postgres(ql)?(\+\w+)?://"),
    "bigquery": re.compile(r"bq://"),
}
"""The start of each database's URLs, by the name of its module and of its extra."""
READ_ONLY = "The query must be one SELECT statement, and the connection is read-only."
Order = Literal["unused", "used", "used_unless_dated"]

_BIGQUERY_URL = re.compile(r"bq://((?:[\w.-]+:)?[\w-]+)(?:\.(\w+)\.([^./`\\]+))?/?")
_COMMENT_OR_STRING = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|--[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_SEMICOLON = re.compile(r";\s*(--[^\n']*)?$")
SPLIT_NAMES = r"(?i)(?:^|[\W_])(?:split|subset|set|partition|ml_use)$"


class ConnectionLost(UserError):
    """The rows were cut off, and running the query again may get them all."""


@dataclass(frozen=True)
class Selection:
    """The columns that a problem uses, by their names in its config."""

    inputs: tuple[str, ...] | None = None
    """None stands for all columns that are not ignored."""
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    """The names of further columns that inference should see, such as those of likely ids."""

    def among(self, columns: list[str]) -> list[str]:
        """Return the columns to read. A struct is read whole if one of its fields is used."""
        find = partial(columns_named, columns=columns)
        for name in (*self.required, *(self.inputs or ())):
            if not find(name):
                raise ConfigError.unknown("column", name, columns)
        used = {column for name in (*self.required, *self.optional) for column in find(name)}
        inputs = columns if self.inputs is None else [c for n in self.inputs for c in find(n)]
        likely = [c for c in columns if any(re.search(pattern, c) for pattern in self.patterns)]
        used |= {*inputs, *likely} - set(match_columns(self.ignored, columns).values())
        return [column for column in columns if column in used]

    def lenient(self) -> "Selection":
        return replace(self, required=(), optional=(*self.required, *self.optional))

    @property
    def is_everything(self) -> bool:
        return self.inputs is None and not self.ignored


@dataclass(frozen=True)
class Query:
    url: str
    """It has no password."""
    sql: str | None
    """It is None for a whole BigQuery table."""
    password: str | None = field(default=None, repr=False)
    selection: Selection = Selection()
    """It applies to a whole table. A query names its own columns."""
    order: Order = "unused"
    """Whether the order of the rows means something to the problem."""

    @property
    def database(self) -> str:
        return database_of(self.url) or ""

    @property
    def statement(self) -> str:
        """The SQL as a subquery can hold it. Its own lines keep a last comment from spreading."""
        return f"\n{_LAST_SEMICOLON.sub('', (self.sql or '').strip())}\n"

    @property
    def has_order_by(self) -> bool:
        """Whether its result is sorted. An ORDER BY in a window or a subquery sorts nothing."""
        depth = 0
        code = _COMMENT_OR_STRING.sub(" ", self.sql or "")
        for token in re.findall(r"[()]|\border\s+by\b", code, re.IGNORECASE):
            if token in ("(", ")"):
                depth += 1 if token == "(" else -1
            elif depth == 0:
                return True
        return False

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.url if self.sql is None else f"the query on {self.url}"

    def failure(self, reason: str, *advice: str) -> UserError:
        return UserError(f"Cannot read {self.label}: {reason.rstrip('.')[:400]}.", *advice)

    def lost(self, reason: str) -> ConnectionLost:
        return ConnectionLost(
            f"The connection to {self.url} was lost: {reason.rstrip('.')[:400]}.",
            "No rows were kept. The same command tries again.",
        )


def columns_named(name: str, columns: list[str]) -> list[str]:
    """Return the table's columns for a config value: a name, a struct's field, or `a,b`."""
    parts = [part.strip().partition(".")[0] for part in name.split(",")]
    return list((match_columns([name], columns) or match_columns(parts, columns)).values())


def database_of(location: str) -> str | None:
    return next((name for name, start in DATABASES.items() if start.match(location)), None)


def sqlite_file(url: str) -> Path:
    """Return the file as an absolute path. As in SQLAlchemy, it follows the third slash."""
    path = url.partition("://")[2].removeprefix("/")
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def bigquery_names(url: str) -> tuple[str, str | None]:
    """Return the project, and the table's full name if the URL has one."""
    if not (match := _BIGQUERY_URL.fullmatch(url)):
        raise UserError(f"{url} is neither bq://PROJECT nor bq://PROJECT.DATASET.TABLE.")
    return match[1], ".".join(match.groups()) if match[2] else None


def names_a_table(location: str) -> bool:
    return database_of(location) == "bigquery" and bigquery_names(location)[1] is not None


def quoted(name: str) -> str:
    """Quote a name for SQLite or PostgreSQL."""
    return '"' + name.replace('"', '""') + '"'
