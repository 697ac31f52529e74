"""The table problem's config. `table_source` is imported late, since it loads Arrow."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Literal, Self

from tpuexp import ConfigError, Features, Location, Names, Problem, Source, register
from tpuexp.typing import JsonObject, Tensor

from ..tables.options import READ_KEYS, ReadOptions

Columns = Annotated[str | list[str], Names()]


@register("table")
class Table(ReadOptions, Problem):
    """Columns of any types, in CSV, TSV, Parquet, Arrow, JSON Lines or xlsx files."""

    sweepable_keys = ("inputs", "ignore")
    reading_keys = (*READ_KEYS, "media_root")
    infers_last = True

    path: Annotated[str, Location()]
    target: Columns
    validation_path: Annotated[str, Location()] | None = None
    test_path: Annotated[str, Location()] | None = None
    id: Columns | None = None  # by default, detected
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

    def settings_by_feature(self, names: Sequence[str]) -> dict[str, JsonObject]:
        """Accept settings for any column of the table, even one that is not used."""
        from .table_source import profile_of

        by_column = super().settings_by_feature(profile_of(self).columns)
        return {name: by_column[name] for name in names if name in by_column}

    def declared(self) -> Features:
        from .table_source import open_table

        return open_table(self).features

    def open(self) -> Source:
        from .table_source import open_table

        return open_table(self).source

    def continuing(self, earlier: Features) -> Self:
        from .continuing_table import with_earlier_types

        return with_earlier_types(self, earlier)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .table_source import open_new_rows

        return open_new_rows(self, location, features, labelled=labelled)

    def cleaned(self, features: Features, name: str, value: object) -> object:
        from ..tables.parse.values import clean_value

        return clean_value(self, features, name, value)

    def cleaned_in_graph(self, features: Features, name: str, raw: Tensor) -> Tensor:
        from ..tables.parse.values import clean_in_graph

        return clean_in_graph(self, features, name, raw)

    @classmethod
    def infer(cls, values: Mapping[str, object]) -> JsonObject | None:
        from .table_source import infer_config

        return infer_config(cls, dict(values))
