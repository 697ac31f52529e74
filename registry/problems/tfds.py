"""The `tfds` problem. Its work is in `records/tfds_source.py`, which loads only when used."""

import re
from dataclasses import field
from typing import Annotated

from tpuexp import ConfigError, Features, Location, Names, Problem, Source, register

from .tfrecord import Keys

SplitName = Annotated[str, Names()]


@register("tfds")
class TensorFlowDatasets(Problem):
    """A data set of TensorFlow Datasets, by name. It needs the tfds extra."""

    sweepable_keys = ("inputs",)

    dataset: str
    data_dir: Annotated[str, Location()] | None = None  # by default, where TFDS keeps its data
    target: Keys = field(default_factory=list)  # by default, as the supervised keys say
    inputs: Keys = field(default_factory=list)
    id: Keys = field(default_factory=list)
    train_split: SplitName = "train"
    validation_split: SplitName | None = None  # by default, known by its name
    test_split: SplitName | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # A namespace would have TFDS fetch and run other people's code.
        if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?", self.dataset, re.ASCII):
            raise ConfigError(
                f"problem.dataset takes NAME, NAME/CONFIG or NAME:1.0.0, not {self.dataset}.",
                key="problem.dataset",
            )
        if self.data_dir and "://" in self.data_dir:
            raise ConfigError(
                "problem.data_dir must be a folder on this machine.",
                "problem=tfrecord reads a prepared data set's files from a URL.",
                key="problem.data_dir",
            )

    def declared(self) -> Features:
        from ..records.tfds_source import declared_dataset

        return declared_dataset(self)

    def open(self) -> Source:
        from ..records.tfds_source import open_dataset

        return open_dataset(self)

    def open_new(self, location: str, features: Features, *, labelled: bool) -> Source:
        from ..records.sources import open_new_records

        return open_new_records(location, features, labelled=labelled)
