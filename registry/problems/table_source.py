"""Opens the table problem: infers features from its files, and builds the source of examples."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tpuexp import (
    ConfigError,
    Features,
    Part,
    Source,
    UserError,
    declare_feature,
    notify,
    open_location,
)
from tpuexp.typing import Folding, JsonObject

from ..features.audio.audio import rate_for
from ..tables import splitting
from ..tables.examples import TableExamples
from ..tables.media_folders import media_folder
from ..tables.names import abridge, match_columns, resolve_columns
from ..tables.options import READ_KEYS, ReadOptions
from ..tables.parse.columns import Conventions
from ..tables.parse.values import CLASS_TYPES, MEDIA_TYPES, NUMERIC_TYPES
from ..tables.schema.guesses import first_doubts
from ..tables.schema.inference import ColumnSample
from ..tables.schema.media_ids import with_media_ids
from ..tables.schema.profile import TableProfile, profile_table
from ..tables.schema.roles import SchemaOverrides, infer_schema, leak_warnings
from ..tables.schema.tagging import with_tags
from ..tables.zones import zone_notes, zone_warnings
from .row_splits import fractions_of, unused_fractions

if TYPE_CHECKING:
    from .forecast import Forecast
    from .table import Table

_PATHS_CHECKED = 20
_VALUES_SAMPLED = 8


def profile_of(problem: Table | Forecast) -> TableProfile:
    targets = [problem.target] if isinstance(problem.target, str) else problem.target
    return profile_table(problem.path, problem, expected=targets)


def open_table(problem: Table, earlier: Features | None = None) -> OpenTable:
    """Open it only once: a command asks several times, and a wide table takes seconds.

    With the features of an `earlier` run on a table, cells are read as they were in that run.
    """
    profile = profile_of(problem)
    if earlier and "conventions" not in earlier.notes:
        earlier = None
    # An archive is opened each time, since the cache may have evicted its files between two jobs.
    media_root = problem.media_root and str(open_location(problem.media_root))
    config = [problem.to_config(), media_root, earlier and dict(earlier.notes)]
    slot = _cache_slot(profile.fingerprint, json.dumps(config))
    if not slot:
        slot.append(OpenTable(problem, profile, earlier))
    return slot[0]


@lru_cache(maxsize=2)
def _cache_slot(fingerprint: str, config: str) -> list[OpenTable]:
    return []


class OpenTable:
    """A table problem with its schema inferred."""

    def __init__(self, problem: Table, profile: TableProfile, earlier: Features | None) -> None:
        if earlier:
            profile = profile.with_literals(earlier.notes.get("literals", {}))
        self._problem, self._profile, self._earlier = problem, profile, earlier
        self._split, self._split_column = self._choose_split()
        self._weight = self._weight_column()
        self._media = media_folder(profile, problem, problem.media_root, "train")
        overrides = self._overrides()
        if problem.data_rules >= 2:
            overrides = with_media_ids(overrides, profile, problem, self._media)
            overrides = with_tags(overrides, profile)
        self.schema = infer_schema(profile, problem, overrides)
        self._check_media()
        self.features = self._declare_features()
        self._train = TableExamples(profile, self.features, problem, problem.media_root, "train")

    @property
    def source(self) -> Source:
        problem, features = self._problem, self.features
        paths = {"validation": problem.validation_path, "test": problem.test_path}
        held_out = {n: _examples(problem, path, features, n) for n, path in paths.items() if path}
        tables = [self._train, *held_out.values()]
        for name, examples in held_out.items():
            _check_held_out(examples, name, features)
        splitter, how = self._splitter(paths)
        folding, fold_keys = self._folding(held_out.get("validation"))

        def parts() -> dict[str, list[Part]]:
            others = {
                name: examples.parts(fold_keys=fold_keys if name == "validation" else None)
                for name, examples in held_out.items()
            }
            return {"train": self._train.parts(splitter, fold_keys), **others}

        remarks = [notice for examples in tables for notice in examples.profile.notices]
        remarks += self._train.media_remarks()
        if self.schema.ids:
            remarks.append(f"Id, carried to predictions: {', '.join(self.schema.ids)}")
        if self._weight:
            remarks.append(f"Weights, for the loss and the metrics: {self._weight}")
        if unused := [f"{name} ({reason})" for name, reason in self.schema.unused.items()]:
            remarks.append(f"Left out: {abridge(unused, 8)}")
        zones = [w for each in tables for w in zone_warnings(each.profile, features, problem)]
        unweighted = [w for examples in held_out.values() for w in examples.weight_warnings()]
        description = _describe(problem.path, self._profile)
        return Source(
            description=f"{description}, {how}" if how else description,
            fingerprint=" ".join(examples.fingerprint() for examples in tables),
            features=features,
            parts=parts,
            remarks=remarks,
            warnings=[*unused_fractions(problem, held_out), *self.warnings, *zones, *unweighted],
            folding=folding,
        )

    @cached_property
    def warnings(self) -> list[str]:
        """The doubtful guesses, those about targets first, and the inputs that leak a target."""
        doubts = {name: self.schema.doubts[name] for name in self.schema.outputs}
        leaks = leak_warnings(self._profile.sample, self._train.parser, self.features)
        return [*first_doubts(doubts | self.schema.doubts), *leaks]

    def _columns(self, names: str | Sequence[str], key: str) -> list[str]:
        return resolve_columns(names, self._profile.columns, f"problem.{key}")

    def _overrides(self) -> SchemaOverrides:
        problem = self._problem
        settings = problem.settings_by_feature(self._profile.columns)
        ignored = self._columns(problem.ignore, "ignore")
        outputs = self._columns(problem.target, "target")
        inputs = None
        if problem.inputs is not None:
            inputs = [n for n in self._columns(problem.inputs, "inputs") if n not in ignored]
        # No group of the training split comes again in validation, so it is no input by default.
        if self._split in ("group", "column") and self._split_column not in (*settings, *outputs):
            ignored.append(self._split_column)
        if self._weight:
            ignored.append(self._weight)
        ids = None if problem.id is None else self._columns(problem.id, "id")
        return SchemaOverrides(outputs, ids=ids, inputs=inputs, ignored=ignored, settings=settings)

    def _weight_column(self) -> str | None:
        problem = self._problem
        if problem.sample_weight is None:
            return None
        (column,) = self._columns([problem.sample_weight], "sample_weight")
        for key, names in {"target": problem.target, "inputs": problem.inputs or ()}.items():
            if column in self._columns(names, key):
                raise ConfigError(
                    f"The weight {column} is also in problem.{key}.",
                    "To use it as both, copy the column under another name.",
                    key="problem.sample_weight",
                )
        return column

    def _choose_split(self) -> tuple[str, str]:
        """Return the method and its column, if any. `auto` looks for a column that names splits."""
        problem = self._problem
        if problem.split_column is not None:
            return problem.split, self._columns([problem.split_column], "split_column")[0]
        if problem.split == "auto":
            for name in self._profile.columns:
                is_split = _names_splits(self._profile.stats[name].distinct or [])
                if is_split and name not in self._columns(problem.target, "target"):
                    return "column", name
        return problem.split, ""

    def _check_media(self) -> None:
        """Check that the files that a column names exist, and take the sample rate of audio."""
        for name, settings in self.schema.inputs.items():
            cells = self._profile.sample.text(name)
            if (kind := self.schema.types[name]) in MEDIA_TYPES and cells.type == pa.string():
                first = cells.drop_null()[:_PATHS_CHECKED].to_pylist()
                paths = [self._media.path(cell, kind) for cell in first]
                if paths and not any(path.exists() for path in paths):
                    raise UserError(
                        f"The column {name} names files that are not there, such as {paths[0]}.",
                        "Give their folder with problem.media_root=FOLDER, or leave the column "
                        f'out with "problem.ignore=[{name}]".',
                    )
                if kind == "audio":
                    settings.setdefault("sample_rate", rate_for(paths))

    def _declare_features(self) -> Features:
        schema, profile, types = self.schema, self._profile, self.schema.types
        classes = [name for name, kind in types.items() if kind in CLASS_TYPES]
        numeric = [name for name in classes if profile.stats[name].non_numbers == {}]
        conventions = Conventions.detect(profile.sample, types)
        notes: JsonObject = {"conventions": vars(conventions), "numeric_classes": numeric}
        notes |= profile.type_notes([*schema.ids, *schema.outputs])
        notes |= profile.literal_notes(types)
        dates = [name for name, kind in types.items() if kind == "date"]
        notes |= zone_notes(profile, dates, self._problem)
        media = [name for name in schema.ids if types.get(name) in MEDIA_TYPES]
        if bare := [n for n in media if not ColumnSample(profile, n, self._problem).media_type()]:
            notes["ids_without_extension"] = bare
        if self._earlier:
            notes = _with_earlier_notes(notes, self._earlier.notes, profile)
        return Features(
            inputs={name: declare_feature("input", name, s) for name, s in schema.inputs.items()},
            outputs={n: declare_feature("output", n, s) for n, s in schema.outputs.items()},
            id_columns=tuple(schema.ids),
            notes=notes,
            sample_weight=self._weight,
        )

    def _splitter(self, given_splits: Mapping[str, object]) -> tuple[splitting.Splitter, str]:
        """Return the splitter, and its description if it holds any rows out."""
        split, column, seed = self._split, self._split_column, self._problem.split_seed
        profile, parser = self._profile, self._train.parser
        if split == "column":
            named = map(splitting.parse_split, profile.stats[column].distinct or ())
            given_splits = {**given_splits, **dict.fromkeys(named, True)}
        fractions = fractions_of(self._problem, given_splits)
        target, output = next(iter(self.features.outputs.items()))
        if split == "time":
            column = column or self._only_date()
            if (kind := self._type_of(column)) not in NUMERIC_TYPES:
                message = f"The column {column} holds neither dates nor numbers."
                raise ConfigError(message, key="problem.split_column")
            splitter = splitting.by_time(profile, column, kind, parser, fractions)
            how = f"split by the time in {column}"
        elif split == "group":
            splitter = splitting.by_group(profile, column, fractions, seed)
            how = f"split by the groups in {column}"
        elif split == "stratified" or (split != "random" and output.base_type in CLASS_TYPES):
            by = column if split == "stratified" and column else target
            kind = output.base_type if by == target else self._type_of(by)
            splitter = splitting.stratified(by, kind, parser, fractions, seed)
            if self._problem.data_rules > 1 and kind != "number" and split != "column":
                splitter = splitting.with_rare_classes(splitter, profile, by, parser, fractions)
            how = f"stratified by {by}"
        else:
            splitter, how = splitting.at_random(fractions, seed), "split at random"
        if split == "column":
            return splitting.by_column(column, splitter), f"split as the column {column} says"
        return splitter, how if any(fractions.values()) else ""

    def _folding(
        self, validation: TableExamples | None
    ) -> tuple[Folding, splitting.FoldKeys | None]:
        """Return how `problem.folds` divides the rows, which is as the split does."""
        split, column, parser = self._split, self._split_column, self._train.parser
        if not self._problem.folds or split in ("auto", "column"):
            return "stratified", None
        if split == "random":
            return "random", None
        column = column or (
            self._only_date() if split == "time" else next(iter(self.schema.outputs))
        )
        if validation and not match_columns([column], validation.profile.columns):
            raise UserError(f"{validation.profile.files[0].name} lacks {column}, for the folds.")
        if split == "group":
            return "group", splitting.hashed_keys(column, seed=0)
        kind = self.schema.types.get(column) or self._type_of(column)
        if split == "time":
            return "time", splitting.number_keys(column, kind, parser)
        if kind == "number":
            return "stratified", splitting.number_keys(column, kind, parser)
        return "stratified", splitting.hashed_keys(column, seed=0)

    def _only_date(self) -> str:
        dates = [name for name in self.features.inputs if self.schema.types[name] == "date"]
        if len(dates) != 1:
            found = f"the dates {', '.join(dates)}" if dates else "no dates"
            message = f"problem.split=time needs problem.split_column: the table has {found}."
            raise ConfigError(message, key="problem.split")
        return dates[0]

    def _type_of(self, name: str) -> str:
        if name in self.schema.inputs:
            return self.schema.types[name]
        return str(ColumnSample(self._profile, name, self._problem).infer().settings.get("type"))


def open_new_rows(problem: Table, location: str, features: Features, *, labelled: bool) -> Source:
    examples = _examples(problem, location, features)
    warnings = list(zone_warnings(examples.profile, features, problem))
    if not labelled:
        examples.drop_labels()
        if examples.ids != features.id_columns:
            ids = " and ".join(features.id_columns)
            warnings.append(f"There is no {ids}, so the predictions have no ids.")
    elif missing := [name for name in features.outputs if name not in examples.labels]:
        raise UserError(f"{location} has no {missing[0]} to score against. Use `tpuexp predict`.")
    own = match_columns(
        examples.ids, examples.profile.types
    )  # ids keep the type that they have here
    if types := {name: str(examples.profile.types[column]) for name, column in own.items()}:
        types = features.notes.get("arrow_types", {}) | types
        features = replace(features, notes={**features.notes, "arrow_types": types})
    return Source(
        description=_describe(location, examples.profile),
        fingerprint=examples.fingerprint(),
        features=replace(features, id_columns=examples.ids),
        parts=lambda: {"test": examples.parts()},
        remarks=[*examples.profile.notices, *examples.media_remarks()],
        warnings=[*warnings, *examples.weight_warnings()],
    )


def infer_config(problem_class: type[Table], values: JsonObject) -> JsonObject:
    """Return the config that `tpuexp init` prints, with every inferred value written out."""
    if "target" not in values:
        options = ReadOptions(**{key: values[key] for key in READ_KEYS if key in values})
        values["target"] = profile_table(values["path"], options).columns[-1]
        notify(f"The last column, {values['target']}, is the target. --target names another.")
    table = open_table(problem_class(**values))
    for warning in table.warnings:
        notify(warning, warning=True)
    schema, ignored = table.schema, values.get("ignore", [])
    ignored = [ignored] if isinstance(ignored, str) else ignored
    return {
        **{key: value for key, value in values.items() if key != "features"},
        "target": list(schema.outputs) if len(schema.outputs) > 1 else next(iter(schema.outputs)),
        "id": schema.ids,
        "ignore": [*ignored, *schema.unused],
        "features": schema.inputs | schema.outputs,
    }


def sample_values(problem: Table) -> dict[str, list[str]]:
    profile = profile_of(problem)
    columns = {name: profile.sample.text(name).drop_null() for name in profile.columns}
    return {
        name: [
            cell if isinstance(cell, str) else f"{len(cell):,} bytes"
            for cell in cells.unique()[:_VALUES_SAMPLED].to_pylist()
        ]
        for name, cells in columns.items()
    }


def _with_earlier_notes(
    own: JsonObject, earlier: Mapping[str, Any], profile: TableProfile
) -> JsonObject:
    """Return the notes with which each cell means what it did in the earlier run."""
    notes = {key: note for key, note in own.items() if key != "zones"}
    notes |= {key: earlier[key] for key in ("numeric_classes", "zones") if key in earlier}
    shown = {key: value for key, value in own["conventions"].items() if value}
    notes["conventions"] = earlier["conventions"] | shown
    kept = [name for name in earlier.get("literals", {}) if name in profile.stats]
    if kept:
        notes["literals"] = own.get("literals", {}) | {n: profile.stats[n].literals for n in kept}
    return notes


def _examples(problem: Table, location: str, features: Features, split: str = "") -> TableExamples:
    profile = profile_table(location, problem, expected=list(features.inputs))
    return TableExamples(profile, features, problem, problem.media_root, split)


def _names_splits(cells: list[str]) -> bool:
    """Tell whether the cells are words such as train and test. Digits could mean anything."""
    are_words = all(splitting.parse_split(cell) and not cell[0].isdigit() for cell in cells)
    return are_words and len(cells) > 1 and "train" in map(splitting.parse_split, cells)


def _check_held_out(examples: TableExamples, split: str, features: Features) -> None:
    name = examples.profile.files[0].name
    if split == "test" and examples.ids != features.id_columns:
        raise UserError(
            f"{name} lacks the id column {' and '.join(features.id_columns)}.",
            'Add it, or do without ids: "problem.id=[]"',
        )
    lacking = [output for output in features.outputs if output not in examples.labels]
    if features.sample_weight and not examples.weight:
        lacking.append(features.sample_weight)
    if split == "validation" and lacking:
        raise UserError(f"{name} has no {lacking[0]}, and so cannot be problem.validation_path.")


def _describe(location: str, profile: TableProfile) -> str:
    files = f" in {len(profile.files):,} files" if len(profile.files) > 1 else ""
    unsigned = location.partition("?")[0] if location.startswith("http") else location
    return f"{unsigned}, {profile.rows:,} rows{files}"
