"""The table problem at work: from its keys and its files to features and a source."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from tpuexp import ConfigError, Features, Source, UserError, declare_feature, notify

from ..features.audio.audio import rate_for
from ..tables import splitting
from ..tables.examples import Examples, converter_for, root_of
from ..tables.options import Reading
from ..tables.parse.columns import Conventions
from ..tables.parse.values import MEDIA_TYPES, Converter, conventions_shown
from ..tables.read.locations import find_files
from ..tables.schema.inference import Column
from ..tables.schema.leaks import leak_warnings
from ..tables.schema.profile import Survey, survey
from ..tables.schema.roles import Schema, Wishes, columns_named, infer_schema
from .row_splits import fractions_of, unused_fractions
from .table import Table

_CLASSES = ("binary", "category")
_PATHS_TRIED = 20


def surveyed(problem: Table) -> Survey:
    targets = [problem.target] if isinstance(problem.target, str) else problem.target
    return survey(find_files(problem.path), problem, targets)


def opened(problem: Table) -> "_Opened":
    """A command asks several times, and inferring a wide table takes seconds."""
    found = surveyed(problem)
    kept = _kept(found.fingerprint, json.dumps(problem.to_config()))
    if not kept:
        kept.append(_Opened(problem, found))
    return kept[0]


@lru_cache(maxsize=2)
def _kept(fingerprint: str, config: str) -> list["_Opened"]:
    return []


class _Opened:
    def __init__(self, problem: Table, found: Survey) -> None:
        self._problem, self._survey = problem, found
        self._remarks = list(found.notices)
        self._split, self._split_column = self._chosen_split()
        self.schema = infer_schema(found, problem, self._wishes())
        self._check_media()
        self.features = self._declared(self.schema)
        self._converter = converter_for(found, self.features, problem, problem.media_root)

    @property
    def source(self) -> Source:
        problem, features = self._problem, self.features
        paths = {"validation": problem.validation_path, "test": problem.test_path}
        own = {
            name: Examples.at(path, features, problem, problem.media_root)
            for name, path in paths.items()
            if path
        }
        for name, examples in own.items():
            _check_held_out(examples, name, features)
        train = Examples(self._survey, features, self._converter)
        splitter, how = self._splitter(paths)

        def parts() -> dict[str, Any]:
            return {"train": train.parts(splitter)} | {n: rows.parts() for n, rows in own.items()}

        others = [notice for examples in own.values() for notice in examples.survey.notices]
        return Source(
            description=", ".join([_described(problem.path, self._survey), *how]),
            fingerprint=" ".join(examples.fingerprint() for examples in (train, *own.values())),
            features=features,
            parts=parts,
            remarks=[*self._remarks, *others, *self._schema_remarks()],
            warnings=[*unused_fractions(problem, own), *self.leaks],
        )

    @cached_property
    def leaks(self) -> list[str]:
        roles = (self.features.inputs, self.features.outputs)
        types = ({name: feature.name for name, feature in role.items()} for role in roles)
        return list(leak_warnings(self._survey.sample_block, self._converter, *types))

    def _named(self, names: Any, key: str) -> list[str]:
        return columns_named(names, self._survey.columns, f"problem.{key}")

    def _wishes(self) -> Wishes:
        problem = self._problem
        settings = problem.settings_by_feature(self._survey.columns)
        left_out = self._named(problem.ignore, "ignore")
        outputs = self._named(problem.target, "target")
        # A group's name never comes again in validation, unless the user knows better.
        if self._split in ("group", "column") and self._split_column not in (*settings, *outputs):
            left_out.append(str(self._split_column))
        inputs = None if problem.inputs is None else self._named(problem.inputs, "inputs")
        if inputs is not None:
            inputs = [name for name in inputs if name not in self._named(problem.ignore, "ignore")]
        ids = None if problem.id is None else self._named(problem.id, "id")
        return Wishes(outputs, ids, inputs, left_out, settings)

    def _chosen_split(self) -> tuple[str, str | None]:
        problem = self._problem
        if problem.split_column is not None:
            return problem.split, self._named([problem.split_column], "split_column")[0]
        for name in self._survey.columns if problem.split == "auto" else ():
            cells = self._survey.distinct[name] or []
            is_words = all(splitting.split_named(cell) and not cell[0].isdigit() for cell in cells)
            is_split = is_words and "train" in map(splitting.split_named, cells) and len(cells) > 1
            if is_split and name not in self._named(problem.target, "target"):
                return "column", name
        return problem.split, None

    def _check_media(self) -> None:
        root = root_of(self._survey, self._problem.media_root)
        converter = Converter(self._problem, Conventions(), root)
        for name, settings in self.schema.inputs.items():
            cells = self._survey.sample[name]
            if settings["type"] in MEDIA_TYPES and cells.type == pa.string():
                paths = list(map(converter.path, cells.drop_null()[:_PATHS_TRIED].to_pylist()))
                if paths and not any(path.exists() for path in paths):
                    raise UserError(
                        f"The column {name} names files that are not there, such as {paths[0]}.",
                        "Give their folder with problem.media_root=FOLDER, or leave the column "
                        f'out with "problem.ignore=[{name}]".',
                    )
                if settings["type"] == "audio":
                    settings.setdefault("sample_rate", rate_for(paths))

    def _declared(self, schema: Schema) -> Features:
        types = {name: s["type"] for name, s in (schema.inputs | schema.outputs).items()}
        numeric = [n for n in types if types[n] in _CLASSES and self._survey.odd[n] == []]
        return Features(
            {name: declare_feature("input", name, s) for name, s in schema.inputs.items()},
            {name: declare_feature("output", name, s) for name, s in schema.outputs.items()},
            tuple(schema.ids),
            {"conventions": conventions_shown(self._survey, types), "numeric_classes": numeric},
        )

    def _schema_remarks(self) -> list[str]:
        unused = [f"{name} ({reason})" for name, reason in self.schema.unused.items()]
        more = f" and {len(unused) - 8:,} more" * (len(unused) > 8)
        return [
            *[f"Id, carried to predictions: {', '.join(self.schema.ids)}"] * bool(self.schema.ids),
            *[f"Left out: {', '.join(unused[:8])}{more}"] * bool(unused),
        ]

    def _splitter(self, own_splits: Mapping[str, Any]) -> tuple[splitting.Splitter, list[str]]:
        """With the words for it, if it is used."""
        split, column, seed = self._split, self._split_column, self._problem.split_seed
        if split == "column":
            cells = self._survey.distinct[str(column)] or ()
            own_splits = {**own_splits, **{str(splitting.split_named(c)): True for c in cells}}
        fractions = fractions_of(self._problem, own_splits)
        target, output = next(iter(self.features.outputs.items()))
        if split == "time":
            column = column or self._only_date()
            kind = self._type_of(column, ("date", "number"))
            splitter = splitting.by_time(self._survey, column, kind, self._converter, fractions)
            how = f"split by the time in {column}"
        elif split == "group":
            splitter = splitting.by_group(self._survey, str(column), fractions, seed)
            how = f"split by the groups in {column}"
        elif split == "stratified" or (split != "random" and output.name in _CLASSES):
            by = column if split == "stratified" and column else target
            kind = output.name if by == target else self._type_of(by, None)
            splitter = splitting.stratified(by, kind, self._converter, fractions, seed)
            how = f"stratified by {by}"
        else:
            splitter, how = splitting.at_random(fractions, seed), "split at random"
        if split == "column":
            return splitting.by_column(str(column), splitter), [
                f"split as the column {column} says"
            ]
        return splitter, [how] * any(fractions.values())

    def _only_date(self) -> str:
        dates = [name for name, feature in self.features.inputs.items() if feature.name == "date"]
        if len(dates) != 1:
            raise ConfigError(
                "problem.split=time needs problem.split_column: the table has "
                + (f"the dates {', '.join(dates)}." if dates else "no dates."),
                key="problem.split",
            )
        return dates[0]

    def _type_of(self, name: str, allowed: tuple[str, ...] | None) -> str:
        settings = self.schema.inputs.get(name)
        column = Column(self._survey, name, self._problem)
        kind = (settings or column.verdict(is_output=False, is_alone=False).settings).get("type")
        if allowed and kind not in allowed:
            raise ConfigError(
                f"The column {name} holds neither dates nor numbers.", key="problem.split_column"
            )
        return str(kind)


def open_new_rows(problem: Table, location: str, features: Features, *, labelled: bool) -> Source:
    examples = Examples.at(location, features, problem, problem.media_root)
    if not labelled:
        examples.without_labels()
    elif lacking := [name for name in features.outputs if name not in examples.labels]:
        raise UserError(f"{location} has no {lacking[0]} to score against. Use `tpuexp predict`.")
    lacks_ids = examples.ids != features.id_columns and not labelled
    no_ids = f"There is no {' and '.join(features.id_columns)}, so the predictions have no ids."
    return Source(
        _described(location, examples.survey),
        examples.fingerprint(),
        replace(features, id_columns=examples.ids),
        lambda: {"test": examples.parts()},
        remarks=examples.survey.notices,
        warnings=[no_ids] * lacks_ids,
    )


def spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(values)
    if "target" not in values:
        reading = Reading(**{f.name: values[f.name] for f in fields(Reading) if f.name in values})
        values["target"] = survey(find_files(values["path"]), reading).columns[-1]
        notify(f"The last column, {values['target']}, is the target. --target names another.")
    table = opened(Table(**values))
    for warning in table.leaks:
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


def _check_held_out(examples: Examples, split: str, features: Features) -> None:
    name = examples.survey.files[0].name
    if split == "test" and examples.ids != features.id_columns:
        raise UserError(
            f"{name} lacks the id column {' and '.join(features.id_columns)}.",
            'Add it, or do without ids: "problem.id=[]"',
        )
    for output in features.outputs if split == "validation" else ():
        if output not in examples.labels:
            raise UserError(f"{name} has no {output}, and so cannot be problem.validation_path.")


def _described(location: str, found: Survey) -> str:
    files = f" in {len(found.files):,} files" * (len(found.files) > 1)
    shown = location.partition("?")[0] if location.startswith("http") else location
    return f"{shown}, {found.rows:,} rows{files}"
