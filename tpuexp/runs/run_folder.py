"""Reads and writes the folder of one run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tpuexp.catalog.feature import Features, features_from_config
from tpuexp.config.experiment import Experiment
from tpuexp.core import atomic
from tpuexp.core.errors import UserError, some
from tpuexp.runs.folder import RESTORE, Folder
from tpuexp.runs.identity import check_plugins, content_digests, identity, plugins_of
from tpuexp.runs.result import FORMAT, RunResult
from tpuexp.typing import JsonObject

_ALWAYS_STORED = ("problem", "model", "hparams", "trainer", "seed")


class RunFolder(Folder):
    kind = "run"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.model_file = path / "model.keras"
        self.scores_file = path / "scores.npz"
        self.out_of_fold_file = path / "out_of_fold.csv"
        self.log_file = path / "train.log"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    def start_run(
        self, experiment: Experiment, features: Features, key: str, digest: str, **facts: object
    ) -> None:
        """Write the config and the manifest. `key` and `digest` are those of the run's shards."""
        facts["described"] = {name: feature.describe() for name, feature in features.all.items()}
        self.start(
            experiment.to_config(),
            plugins=plugins_of(experiment, features),
            contents=content_digests(experiment, digest),
            data={"key": key, "digest": digest, "features": features.to_config(), **facts},
        )

    def experiment(self) -> Experiment:
        check_plugins(self.manifest["plugins"], self.path)
        config = self.read_config()
        # Defaults would take the place of what a file that was cut short has lost.
        if lost := [key for key in _ALWAYS_STORED if config.get(key) is None]:
            file = self.path / "config.yaml"
            raise UserError(f"{file} is damaged: it has no {some(lost)}.", RESTORE)
        return Experiment.from_config(config)

    def features(self) -> Features:
        """Return the features that the saved model takes and gives."""
        manifest = self.manifest
        check_plugins(manifest["plugins"], self.path)
        return features_from_config(manifest.get("model_features") or manifest["data"]["features"])

    def record_model_features(self, features: Features) -> None:
        """Record the saved model's features, where they are not those of the run's data."""
        manifest, config = self.manifest, features.to_config()
        if config != manifest["data"]["features"]:
            atomic.write_json(self.path / "manifest.json", manifest | {"model_features": config})

    def check_same(self, experiment: Experiment, data_digest: str) -> None:
        """Refuse to resume if the folder holds another experiment, or other data."""
        if self.has_config:
            self.refuse_differences(
                identity(self.experiment(), self.manifest["contents"]),
                identity(experiment, content_digests(experiment, data_digest)),
            )

    def read_result(self) -> RunResult | None:
        content = self.read("result.json")
        return RunResult.from_json(content) if content else None

    def write_result(self, result: RunResult) -> None:
        atomic.write_json(self.path / "result.json", result.to_json())

    def read_history(self) -> list[JsonObject]:
        file = self.path / "metrics.jsonl"
        try:  # the last line may be half written
            return list(map(json.loads, file.read_text(encoding="utf-8").split("\n")[:-1]))
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise UserError(f"{file} is damaged.", RESTORE) from error

    def write_error_analysis(self, outputs: JsonObject) -> None:
        content = json.dumps({"format": FORMAT, "outputs": outputs}, allow_nan=False)
        atomic.write_text(self.path / "findings.json", content)

    def write_explanation(self, explanation: JsonObject) -> None:
        atomic.write_json(self.path / "explanation.json", {"format": FORMAT, **explanation})

    def drop_weights(self) -> None:
        atomic.remove(self.model_file)
        atomic.remove(self.scores_file)
        atomic.remove(self.out_of_fold_file)
        atomic.remove(self.checkpoints)
        atomic.remove(self.path / "findings.json")
        atomic.remove(self.path / "explanation.json")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process from training in this folder."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another tpuexp is training in {self.path}.",
                "Wait for it, or choose another out=.",
            ) from None
        try:
            with lock:
                yield
        finally:
            if not self.is_started:
                atomic.remove(self.path / ".lock")
