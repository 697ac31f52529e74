"""The config keys of the problems that read a table from a file or from a database."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from tpuexp import ConfigError, Location, Names, Problem, Source, UserError, split_password
from tpuexp.typing import JsonObject

from .queries import Order, Query, Selection, database_of, names_a_table, sqlite_file

if TYPE_CHECKING:
    from .snapshots import QuerySnapshot

Sql = Annotated[str, Names()]  # the command line takes it literally
_OTHER_DATABASES = re.compile(
    r"(mysql|mariadb|mssql|oracle|snowflake|redshift|clickhouse|duckdb|jdbc)[\w+:]*://"
)
_EXAMPLE = '"problem.{key}=SELECT * FROM my_table"'


@dataclass
class Snapshots:
    """The snapshots that stand in for a problem's queries, by the config key of their path."""

    by_key: dict[str, QuerySnapshot] = field(default_factory=dict)

    def path(self, otherwise: str) -> str:
        """Return the file of the main query, if there is one."""
        return str(self.by_key["path"].file) if "path" in self.by_key else otherwise

    def lacks_order(self, key: str = "path") -> bool:
        return key in self.by_key and not self.by_key[key].is_ordered

    def named(self, text: str) -> str:
        """Name the queries in a message, in place of their files in the cache."""
        for snapshot in self.by_key.values():
            text = text.replace(str(snapshot.file), snapshot.query.label)
        if len(self.by_key) == 1:
            text = text.replace(snapshot.file.name, "the fetched table")
        return text

    @property
    def remarks(self) -> list[str]:
        return [remark for snapshot in self.by_key.values() for remark in snapshot.remarks]

    @property
    def warnings(self) -> list[str]:
        return [warning for snapshot in self.by_key.values() for warning in snapshot.warnings]

    def describe(self, source: Source) -> Source:
        return replace(
            source,
            description=self.named(source.description),
            remarks=[*self.remarks, *map(self.named, source.remarks)],
            warnings=[*self.warnings, *map(self.named, source.warnings)],
        )

    @contextmanager
    def naming_errors(self) -> Iterator[Self]:
        try:
            yield self
        except UserError as error:
            error.args = tuple(self.named(str(line)) for line in error.args)
            raise


@dataclass(kw_only=True)
class QueryProblem(Problem):
    """A problem whose paths may be the URLs of databases.

    A subclass fetches snapshots, and reads them as it reads any Parquet file.
    """

    query_keys: ClassVar[Mapping[str, str]] = {"path": "query"}
    """The key of the SQL that goes with each path."""

    path: Annotated[str, Location()]
    """A file, folder, archive, glob or URL, or the URL of a database."""
    query: Sql | None = None
    """The SQL that gives the rows, if `path` is a database."""
    snapshot: Annotated[str, Names()] | None = None
    """Any name. Under a new one, the queries run again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Passwords leave the fields at once, so that nothing that saves or prints them has one.
        self._passwords: dict[str, str | None] = {}
        for key in self.query_keys:
            if location := getattr(self, key):
                setattr(self, key, self._public(location))
        if names_a_table(self.path):
            # Other columns would be read, and so the rows would be sorted and split differently.
            sweepable = set(self.sweepable_keys or ()) - {"inputs", "ignore"}
            self.sweepable_keys = tuple(sweepable)  # type: ignore[misc]

    def to_config(self) -> JsonObject:
        """Leave out the keys that are unset, so that the shards of a file keep their cache key."""
        unset = [k for k in (*self.query_keys.values(), "snapshot") if getattr(self, k) is None]
        return {key: value for key, value in super().to_config().items() if key not in unset}

    def _fetch(self, selection: Selection, orders: Mapping[str, Order]) -> Snapshots:
        """Return the snapshots for the paths in `orders`, running the queries that have none."""
        queries = {}
        for key, order in orders.items():
            sql = getattr(self, self.query_keys[key])
            location = getattr(self, key) or (self.path if sql else "")
            self._check_takes_query(key, location)
            if database_of(location):
                # Test data may lack the target.
                own = selection.lenient() if key == "test_path" else selection
                queries[key] = self._query(location, self.query_keys[key], own, order)
        if not queries:
            return Snapshots()
        from .snapshots import cached_snapshot

        return Snapshots({key: cached_snapshot(q, self.snapshot) for key, q in queries.items()})

    def _fetch_new(self, location: str, columns: Sequence[str], order: Order) -> Snapshots:
        """Return the snapshot of new data for a trained run, which is never an earlier one."""
        self._check_takes_query("path", self.path)
        if not database_of(location):
            return Snapshots()
        from .snapshots import fresh_snapshot

        selection = Selection(inputs=(), optional=tuple(columns))
        query = self._query(self._public(location), "query", selection, order)
        return Snapshots({"path": fresh_snapshot(query)})

    def _changed(self, **changes: Any) -> Self:
        """Return a copy with other values, which still has the passwords."""
        copy = replace(self, **changes)
        copy._passwords = self._passwords
        return copy

    def _on_files(self, snapshots: Snapshots, **changes: Any) -> Self:
        """Return the same problem, with the snapshots' files in place of its queries."""
        if not snapshots.by_key:
            return self
        changes |= dict.fromkeys(self.query_keys.values())
        changes |= {key: str(snapshot.file) for key, snapshot in snapshots.by_key.items()}
        return replace(self, **changes)

    def _check_takes_query(self, key: str, location: str) -> None:
        query_key = self.query_keys[key]
        has_query = getattr(self, query_key) is not None
        if has_query and (not database_of(location) or names_a_table(location)):
            raise ConfigError(
                f"problem.{query_key} needs a database to run on.",
                "That is sqlite:///FILE, postgresql://USER@HOST/DATABASE or bq://PROJECT.",
                key=f"problem.{query_key}",
            )

    def _query(self, url: str, key: str, selection: Selection, order: Order) -> Query:
        if names_a_table(url):
            return Query(url, None, selection=selection)
        if not (sql := getattr(self, key) or "").strip():
            raise ConfigError(
                f"{url} needs problem.{key}, which says what to read.",
                f"Add one, as in {_EXAMPLE.format(key=key)}.",
            )
        return Query(url, sql, self._passwords.get(url), order=order)

    def _public(self, location: str) -> str:
        """Return the location as a run saves it: absolute, and with no password."""
        if database_of(location) == "sqlite":
            return f"sqlite:///{sqlite_file(location)}"
        if other := _OTHER_DATABASES.match(location):  # its URL may hold a password
            raise ConfigError(
                f"tpuexp reads SQLite, PostgreSQL and BigQuery, and not {other[1]}.",
                "Export the table as Parquet, or give tpuexp.run a data frame.",
            )
        if database_of(location) != "postgres":
            return location
        public, password = split_password(location)
        if "sslpassword=" in public:
            raise ConfigError(
                "A database's URL cannot hold sslpassword, since the URL is saved with the run.",
                "Put it in ~/.pg_service.conf, and name the service in the URL with ?service=NAME.",
            )
        if password is not None:
            self._passwords[public] = password
        return public


def as_names(*values: str | Sequence[str] | None) -> tuple[str, ...]:
    """Join config values that are each a name, a list of names or null."""
    lists = ([value] if isinstance(value, str) else value or () for value in values)
    return tuple(name for names in lists for name in names)
