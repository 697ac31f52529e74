"""Sends runs to MLflow. What the server has already is asked of the server, and not sent again."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from tpuexp.config.keys import flatten
from tpuexp.config.overrides import format_value
from tpuexp.core.errors import UserError
from tpuexp.core.invocation import current_user
from tpuexp.core.redaction import without_secrets
from tpuexp.trackers.tracked_runs import RUNNING, TrackedRun

# Stored models name this module, so it must stay.
_LOADER = "tpuexp.scripting.pyfunc"
_STATUSES = {
    RUNNING: "RUNNING",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
}
_FOLDER_TAG, _PATH_TAG = "tpuexp.folder_id", "tpuexp.path"
_VIEW = "workflowType=machine_learning"  # or the page opens on its views for language models


@dataclass
class _Stored:
    """What the server has of one run."""

    id: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]

    @classmethod
    def of(cls, run: Run) -> "_Stored":
        return cls(
            run.info.run_id, run.info.status, run.data.params, run.data.tags, run.data.metrics
        )


@contextmanager
def _short_network_errors() -> Iterator[None]:
    """MLflow's own message ends in the cause, after several lines' worth of wrappers."""
    try:
        yield
    except MlflowException as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"{_store()} does not answer: {cause.strerror or cause}.") from error


class MlflowTracker:
    @_short_network_errors()
    def __init__(self, folder_id: str, state_folder: Path) -> None:
        self._client, self._folder_id = mlflow.MlflowClient(), folder_id
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        self._stored: dict[str, _Stored] = {}
        query, token = f"tags.`{_FOLDER_TAG}` = '{folder_id}'", None
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            self._stored |= {run.data.tags[_PATH_TAG]: _Stored.of(run) for run in page}
            if not (token := page.token):
                break

    @property
    def location(self) -> str:
        store, run = _store(), self._stored["."].id
        if store.startswith("http"):
            return f"{store}/#/experiments/{self._experiment}/runs/{run}?{_VIEW}"
        return f"run {run} in {store}"

    @_short_network_errors()
    def send(self, runs: Iterable[TrackedRun]) -> None:
        with_files = []
        for run in runs:
            stored = self._stored.get(run.key) or self._create(run)
            self._send_values(run, stored)
            self._send_status(run, stored)
            if run.file_digests:
                with_files.append((run, stored))
        # Files go to another store, which may fail while the server works.
        for run, stored in with_files:
            for name, digest in run.file_digests.items():
                if stored.tags.get(tag := f"tpuexp.{name}_digest") != digest:
                    if name == "model":
                        self._send_model(run, stored)
                    else:
                        self._client.log_text(stored.id, run.report(), "report.html")
                    self._client.set_tag(stored.id, tag, digest)
                    stored.tags[tag] = digest

    def close(self) -> None:
        pass

    def _named_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tpuexp"
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return str(self._client.create_experiment(name, tags=tags))

    def _create(self, run: TrackedRun) -> _Stored:
        tags = {_FOLDER_TAG: self._folder_id, _PATH_TAG: run.key, "mlflow.source.name": "tpuexp"}
        tags["mlflow.user"] = run.first_start.get("user", current_user()).rpartition("@")[0]
        if commit := run.first_start.get("commit"):
            tags["mlflow.source.git.commit"] = commit
        if run.parent:
            tags["mlflow.parentRunId"] = self._stored[run.parent.key].id
        created = self._client.create_run(self._experiment, _millis(run.started), tags, run.name)
        self._stored[run.key] = _Stored.of(created)
        return self._stored[run.key]

    def _send_values(self, run: TrackedRun, stored: _Stored) -> None:
        # A row's `epoch` is its last value, so a row that arrived in part is sent again.
        metrics = [
            Metric(valid_key(name), value, _millis(epoch.time), epoch.number)
            for epoch in run.epochs
            if epoch.number > stored.metrics.get("epoch", 0)
            for name, value in epoch.values.items()
        ]
        metrics += [own for own in _scores(run) if stored.metrics.get(own.key) != own.value]
        config = {valid_key(key): _text(value) for key, value in flatten(run.config).items()}
        params = {key: value for key, value in config.items() if key not in stored.params}
        tags = dict.fromkeys(run.tags, "true")
        tags |= {f"tpuexp.{key}": value for key, value in run.facts.items()}
        # A parameter cannot change in MLflow, but a resume may change the trainer or the budget.
        for key, first in stored.params.items():
            tags[f"tpuexp.now.{key}"] = "" if config.get(key, first) == first else config[key]
        tags = {valid_key(key): _text(value) for key, value in tags.items()}
        tags = {key: value for key, value in tags.items() if stored.tags.get(key, "") != value}
        self._client.log_batch(
            stored.id,
            metrics,
            [Param(*pair) for pair in params.items()],
            [RunTag(*pair) for pair in tags.items()],
            synchronous=True,
        )
        stored.metrics |= {metric.key: metric.value for metric in metrics}
        stored.params |= params
        stored.tags |= tags

    def _send_status(self, run: TrackedRun, stored: _Stored) -> None:
        status = _STATUSES.get(run.state, "FAILED")
        if status == stored.status:
            return
        if run.state == RUNNING:
            self._client.update_run(stored.id, status)
        else:
            self._client.set_terminated(stored.id, status, _millis(run.ended))
        stored.status = status

    def _send_model(self, run: TrackedRun, stored: _Stored) -> None:
        """Log it as `mlflow.pyfunc.log_model` would, which needs a global active run."""
        from mlflow.models import Model, ModelSignature
        from mlflow.types import ParamSchema, ParamSpec

        logged = self._client.create_logged_model(self._experiment, "model", stored.id)
        options = [ParamSpec(name, "boolean", False) for name in ("probabilities", "long")]
        with run.model_folder() as folder, tempfile.TemporaryDirectory() as scratch:
            mlflow.pyfunc.save_model(
                scratch,
                loader_module=_LOADER,
                data_path=str(folder),
                mlflow_model=Model(run_id=stored.id, model_id=logged.model_id),
                signature=ModelSignature(params=ParamSchema(options)),
                pip_requirements=[f"tpuexp[mlflow]=={metadata.version('tpuexp')}"],
            )
            self._client.log_model_artifacts(logged.model_id, scratch)
        self._client.finalize_logged_model(logged.model_id, "READY")
        self._client.log_outputs(stored.id, [LoggedModelOutput(logged.model_id, step=0)])
        self._client.log_batch(stored.id, _scores(run, logged.model_id), synchronous=True)


def valid_key(key: str) -> str:
    """Return a name that MLflow takes. One that must change gets a suffix, to stay unique."""
    parts = re.sub(r"[^\w. /-]", "_", key).split("/")
    valid = "/".join(part if part and not part.startswith(".") else f"_{part}" for part in parts)
    if valid == key and len(key) <= MAX_ENTITY_KEY_LENGTH:
        return key
    suffix = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:6]
    return f"{valid[: MAX_ENTITY_KEY_LENGTH - len(suffix) - 1]}-{suffix}"


def _store() -> str:
    return without_secrets(mlflow.get_tracking_uri()).rstrip("/")


def _scores(run: TrackedRun, model_id: str | None = None) -> list[Metric]:
    now = _millis(time.time())  # of two values with the same time, MLflow would show the larger
    return [
        Metric(valid_key(name), value, now, 0, model_id=model_id)
        for name, value in run.scores.items()
    ]


def _text(value: object) -> str:
    return (value if isinstance(value, str) else format_value(value))[:MAX_PARAM_VAL_LENGTH]


def _millis(seconds: float) -> int:
    return round(seconds * 1000)
