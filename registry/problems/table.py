from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from typing import Annotated, Any, Literal

from tpuexp import ConfigError, Features, Location, Names, Problem, Source, register

from ..tables.options import Reading

Columns = Annotated[str | list[str], Names()]

READING_KEYS = tuple(key.name for key in fields(Reading))


@register("table")
class Table(Reading, Problem):
    """Columns of any types, in CSV, TSV, Parquet, JSON Lines or xlsx files."""

    sweepable_keys = ("inputs", "ignore")
    reading_keys = (*READING_KEYS, "media_root")
    infers_last = True

    path: Annotated[str, Location()]
    target: Columns
    validation_path: Annotated[str, Location()] | None = None
    test_path: Annotated[str, Location()] | None = None
    id: Columns | None = None  # by default, recognised
    inputs: Columns | None = None  # by default, all other columns
    ignore: Columns = field(default_factory=list)
    split: Literal["auto", "random", "stratified", "time", "group", "column"] = "auto"
    split_column: Annotated[str, Names()] | None = None
    media_root: Annotated[str, Location()] | None = None  # by default, the table's folder

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target:
            raise ConfigError("problem.target names no column.", key="problem.target")
        if self.split in ("group", "column") and self.split_column is None:
            raise ConfigError(
                f"problem.split={self.split} needs problem.split_column.", key="problem.split"
            )
        if self.split in ("auto", "random") and self.split_column is not None:
            raise ConfigError(
                "problem.split_column needs problem.split=time, group, column or stratified.",
                key="problem.split_column",
            )

    def settings_by_feature(self, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """A column may keep its settings while it is left out."""
        from .table_source import surveyed

        by_column = super().settings_by_feature(surveyed(self).columns)
        return {name: by_column[name] for name in names if name in by_column}

    def declared(self) -> Features:
        from .table_source import opened

        return opened(self).features

    def open(self) -> Source:
        from .table_source import opened

        return opened(self).source

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .table_source import open_new_rows

        return open_new_rows(self, location, features, labelled=labelled)

    def cleaned(self, features: Features, name: str, value: Any) -> Any:
        from ..tables.parse.requests import cleaned

        return cleaned(self, features, name, value)

    def cleaned_in_graph(self, features: Features, name: str, raw: Any) -> Any:
        from ..tables.parse.requests import cleaned_in_graph

        return cleaned_in_graph(self, features, name, raw)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> dict[str, Any] | None:
        from .table_source import spelled_out

        return spelled_out(values)
