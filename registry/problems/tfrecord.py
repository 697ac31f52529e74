"""The `tfrecord` problem. The package `records` reads its files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any

from tpuexp import ConfigError, Features, Location, Names, Problem, Source, register
from tpuexp.typing import JsonObject

from ..databases.queries import database_of
from ..records.files import format_names, record_files, require_keys, sample_records
from ..records.inference import are_tfrecords, infer_schema
from ..records.sources import (
    declare_features,
    describe_values,
    format_values,
    open_new_records,
    open_records,
)

Keys = Annotated[str | list[str], Names()]
_RECORDS_SAMPLED = 32


def as_list(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(dict.fromkeys(keys))


@register("tfrecord")
class TFRecord(Problem):
    """TFRecord files of tf.train.Example, with problem.features as their schema."""

    sweepable_keys = ()

    path: Annotated[str, Location()]
    """A file, folder, glob or URL."""
    target: Keys = field(default_factory=list)
    """The record key to predict, or a list of keys."""
    validation_path: Annotated[str, Location()] | None = None
    """The validation split, if it has files of its own."""
    test_path: Annotated[str, Location()] | None = None
    """The test split, if it has files of its own. It does not need the target."""
    id: Keys = field(default_factory=list)
    """The record keys that are copied to the predictions."""

    def declared(self) -> Features:
        targets = as_list(self.target)
        if not self.features:
            raise self._incomplete("problem=tfrecord needs a schema.")
        if not targets:
            raise self._incomplete("problem.target names no key.")
        for key in (*targets, *self.features):
            if "type" not in self.features.get(key, {}):
                raise self._incomplete(f"The schema gives {key} no type.", key)
        if self.features.keys() <= set(targets):
            raise self._incomplete("The schema has no input.")
        return declare_features(self.features, targets, as_list(self.id), {})

    def open(self) -> Source:
        features, files = self.declared(), {}
        paths = {"train": self.path, "validation": self.validation_path, "test": self.test_path}
        for split, path in paths.items():
            if path:
                files[split] = record_files(path)
                needed = features.inputs if split == "test" else features.all
                require_keys(files[split], [*needed, *as_list(self.id)], path)
        count = len(files["train"])
        description = f"{self.path}, {count:,} files" if count > 1 else self.path
        return open_records(self, features, files, description)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        return open_new_records(location, features, labelled=labelled)

    @classmethod
    def infer(cls, values: Mapping[str, Any]) -> JsonObject | None:
        if database_of(values["path"]) or not are_tfrecords(files := record_files(values["path"])):
            return None
        given = cls(**values)
        ids = as_list(given.id) if "id" in values else None
        schema = infer_schema(files, given.path, as_list(given.target), ids, given.features)
        return {**values, **schema}

    def _sample_values(self) -> dict[str, list[str]]:
        values = defaultdict(list)
        for record in sample_records(record_files(self.path), _RECORDS_SAMPLED):
            for key, own in record.items():
                values[key].append(format_values(own))
        return dict(values)

    def _incomplete(self, mistake: str, *keys: str) -> ConfigError:
        """Return the error for an incomplete schema, which shows what the first record holds."""
        files = record_files(self.path)
        require_keys(files, keys, self.path)  # a misspelt key is the likelier mistake
        record = next(sample_records(files))
        held = [f"{key} ({describe_values(record[key])})" for key in sorted(record)]
        return ConfigError(
            mistake,
            f"The first record has {format_names(held)}.",
            "Give each key to use a problem.features.KEY.type, and name one as problem.target.",
            "`tpuexp init PATH --target KEY` drafts that.",
        )
