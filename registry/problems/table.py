"""The table problem's config. `table_source` is imported late, since it loads Arrow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from tpuexp import ConfigError, Features, Location, Names, Source, notify, register
from tpuexp.typing import JsonObject, Tensor

from ..databases.problem import QueryProblem, Snapshots, Sql, as_names
from ..databases.queries import SPLIT_NAMES, Selection
from ..features.scalar.category import without_default
from ..tables.names import ID_NAME
from ..tables.options import READ_KEYS, ReadOptions
from .table_folders import open_media_folder

Columns = Annotated[str | list[str], Names()]


@register("table")
class Table(ReadOptions, QueryProblem):
    """Columns of any types, in CSV, Parquet, Arrow, JSON Lines or xlsx files, or a database."""

    sweepable_keys = ("inputs", "ignore")
    reading_keys = (*READ_KEYS, "media_root", "query")
    query_keys: ClassVar = {
        "path": "query",
        "validation_path": "validation_query",
        "test_path": "test_query",
    }
    has_example_per_row = True
    infers_last = True

    target: Columns
    """The column to predict, or a list of columns."""
    validation_path: Annotated[str, Location()] | None = None
    """The validation split, if it has files of its own."""
    test_path: Annotated[str, Location()] | None = None
    """The test split, if it has files of its own. It does not need the target."""
    validation_query: Sql | None = None
    """The SQL of the validation split, by default on the database of `path`."""
    test_query: Sql | None = None
    """The SQL of the test split, by default on the database of `path`."""
    id: Columns | None = None
    """The columns that are copied to the predictions. By default they are detected."""
    inputs: Columns | None = None
    """The columns that the model sees. By default, all the others."""
    ignore: Columns = field(default_factory=list)
    """The columns that the model does not see."""
    split: Literal["auto", "random", "stratified", "time", "group", "column"] = "auto"
    """How the held-out rows are chosen."""
    split_column: Annotated[str, Names()] | None = None
    """The column of times, groups, strata or split names that `split` goes by."""
    sample_weight: Annotated[str, Names()] | None = None
    """The column that weighs the rows in the loss and the metrics."""
    media_root: Annotated[str, Location()] | None = None
    """The folder that paths of photos and recordings start from. By default, the table's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._earlier: Features | None = None  # those of the run that training starts from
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

    def to_config(self) -> JsonObject:
        return without_default(super().to_config(), "sample_weight", None)

    def settings_by_feature(self, names: Sequence[str]) -> dict[str, JsonObject]:
        """Accept settings for any column of the table, even one that is not used."""
        from .table_source import profile_of

        with self._as_files() as (table, _):
            by_column = super(Table, table).settings_by_feature(profile_of(table).columns)
        return {name: by_column[name] for name in names if name in by_column}

    def declared(self) -> Features:
        from .table_source import open_table

        with self._as_files() as (table, _):
            return open_table(table, self._earlier).features

    def open(self) -> Source:
        from .table_source import open_table

        with self._as_files() as (table, snapshots):
            source = snapshots.describe(open_table(table, self._earlier).source)
        return _with_order_warning(source) if snapshots.lacks_order("test_path") else source

    def continuing(self, earlier: Features) -> Self:
        from .continuing_table import with_earlier_types

        with self._as_files() as (table, _):
            typed = with_earlier_types(table, earlier)
        problem = self._changed(features=typed.features, id=typed.id)
        problem._earlier = earlier
        return problem

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from .table_source import open_new_rows

        columns = [*features.id_columns, *features.all, *as_names(features.sample_weight)]
        snapshots = self._fetch_new(location, columns, "used")
        path = snapshots.path(otherwise=location)
        if files := open_media_folder(path, features, labelled=labelled):
            return files
        with snapshots.naming_errors():
            source = snapshots.describe(open_new_rows(self, path, features, labelled=labelled))
        return _with_order_warning(source) if snapshots.lacks_order() and not labelled else source

    def _sample_submission(self, data: str | None) -> str | None:
        from ..tables.media_folders import is_sample_submission

        location = data or self.test_path or ""
        is_csv = location.lower().endswith(".csv")
        return (
            location if self.data_rules >= 2 and is_csv and is_sample_submission(location) else None
        )

    def _sample_values(self) -> dict[str, list[str]]:
        from .table_source import sample_values

        with self._as_files() as (table, _):
            return sample_values(table)

    def cleaned(self, features: Features, name: str, value: object) -> object:
        from ..tables.parse.values import clean_value

        return clean_value(self, features, name, value)

    def cleaned_in_graph(self, features: Features, name: str, raw: Tensor) -> Tensor:
        from ..tables.parse.values import clean_in_graph

        return clean_in_graph(self, features, name, raw)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> JsonObject | None:
        from .table_source import infer_config

        # Without a target, all columns are fetched, and the last one becomes the target.
        table = cls(**{"target": "?", **values})
        snapshots = table._snapshots(table._selection() if "target" in values else Selection())
        if not snapshots.by_key:
            return infer_config(cls, dict(values))
        for warning in snapshots.warnings:
            notify(warning, warning=True)
        for remark in snapshots.remarks:
            notify(remark)
        given, files = table.to_config(), table._reading(snapshots)
        places = {*cls.query_keys, *cls.query_keys.values()}
        on_files = {key: getattr(files, key) for key in (*places, "ignore", "features")}
        with snapshots.naming_errors():
            config = infer_config(cls, {**values, **on_files})
        config["ignore"] = list(dict.fromkeys([*table._ignored(), *config["ignore"]]))
        inferred = {key: value for key, value in config.items() if key not in places}
        return {key: given[key] for key in values if key in places} | inferred

    @contextmanager
    def _as_files(self) -> Iterator[tuple[Self, Snapshots]]:
        with self._snapshots(self._selection()).naming_errors() as snapshots:
            yield self._reading(snapshots), snapshots

    def _snapshots(self, selection: Selection) -> Snapshots:
        # Predictions come in the order of the test rows.
        return self._fetch(
            selection, {"path": "unused", "validation_path": "unused", "test_path": "used"}
        )

    def _selection(self) -> Selection:
        sought = {ID_NAME.pattern: self.id is None, SPLIT_NAMES: self.split == "auto"}
        return Selection(
            inputs=None if self.inputs is None else as_names(self.inputs),
            required=as_names(self.target, self.id, self.split_column, self.sample_weight),
            ignored=self._ignored(),
            patterns=tuple(pattern for pattern, is_sought in sought.items() if is_sought),
        )

    def _ignored(self) -> tuple[str, ...]:
        names = self.ignore.split(",") if isinstance(self.ignore, str) else self.ignore
        return tuple(name.strip() for name in names)

    def _reading(self, snapshots: Snapshots) -> Self:
        """Return the table on its snapshots, without settings for columns that those lack."""
        main = snapshots.by_key.get("path")
        if main is None or all(main.was_read.values()):
            return self._on_files(snapshots)
        features = {name: own for name, own in self.features.items() if not main.left_behind(name)}
        ignore = [name for name in self._ignored() if not main.left_behind(name)]
        return self._on_files(snapshots, features=features, ignore=ignore)


def _with_order_warning(source: Source) -> Source:
    if source.features.id_columns:
        return source
    warning = (
        "The rows have no id and the query has no ORDER BY, so nothing tells which row a "
        "prediction is for. Add an ORDER BY, or train with problem.id=COLUMN."
    )
    return replace(source, warnings=[*source.warnings, warning])
