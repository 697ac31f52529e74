"""Reads what a list of runs shows about each. It is quick, and a damaged folder is no error."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from tpuexp.core.errors import UserError, first_line
from tpuexp.core.invocation import current_user
from tpuexp.runs.channel import is_running
from tpuexp.runs.finding import find_folders
from tpuexp.runs.folder import Folder
from tpuexp.runs.result import UNFINISHED, Status
from tpuexp.runs.skimming import DAMAGE, skim_config, skim_manifest
from tpuexp.runs.sweep_folder import SweepFolder
from tpuexp.typing import JsonObject

State = Literal[Status, "running", "killed", "unfinished", "damaged"]
STATES: tuple[State, ...] = get_args(State)


@dataclass(frozen=True)
class Summary:
    """A run, or a sweep with the score and the config of its best run."""

    path: Path
    date: datetime
    state: State
    kind: str = ""
    reason: str = ""
    """Why it is not complete."""
    metric: str = ""
    score: float | None = None
    tags: list[str] = field(default_factory=list)
    config: JsonObject = field(default_factory=dict)
    """By dotted key, and without secrets."""
    start: JsonObject = field(default_factory=dict)
    """The command that began it, with its commit. Version 0.1 recorded none."""
    trials: dict[str, int] | None = None
    scored_run: Path | None = None
    """The run folder that the score comes from."""
    digest: str = ""
    """The digest of that run's data."""
    held_out: str = ""
    """Its `held_out_key`. Version 0.1 recorded none."""
    outputs: dict[str, JsonObject] = field(default_factory=dict)
    """The config of each of its output features."""
    chosen_on_validation: bool = False

    @property
    def model(self) -> str:
        return str(self.config.get("model.name", ""))

    @property
    def data(self) -> str:
        """The path, URL or name of its data."""
        keys = ("problem.path", "problem.dataset", "problem.name")
        return str(next(filter(None, map(self.config.get, keys)), ""))

    @property
    def trained_on_validation(self) -> bool:
        return bool(self.config.get("problem.train_on_validation"))


def summaries_under(root: Path) -> Iterator[Summary]:
    for path in find_folders(root):
        try:
            yield from _summaries(path, job=path)
        except DAMAGE as error:
            is_worded = isinstance(error, UserError)
            reason = first_line(error) if is_worded else "Its files are not as tpuexp wrote them."
            yield Summary(path, _modified(path), "damaged", reason=reason)


def _summaries(path: Path, job: Path) -> list[Summary]:
    """A sweep over several problems has no one score, so each of its studies stands for itself."""
    folder = Folder(path)
    if not folder.is_started:
        return [Summary(path, _modified(path), "running")]
    manifest, result = skim_manifest(folder), folder.read("result.json")
    studies = [SweepFolder(path).study(name).path for name in manifest.get("studies", ())]
    if studies and result and "metric" not in result:
        return [summary for study in studies for summary in _summaries(study, job)]
    starts = (manifest if path == job else Folder(job).manifest).get("starts", [])
    config = skim_config(Folder(studies[0]) if studies else folder)
    summary = Summary(
        path,
        datetime.fromisoformat(starts[0]["date"]).astimezone(UTC) if starts else _modified(path),
        _state(job, manifest["kind"], result, starts),
        kind=manifest["kind"],
        reason="" if result.get("reason") == UNFINISHED else str(result.get("reason", "")),
        metric=str(result.get("metric", "")),
        score=None if result.get("value") is None else float(result["value"]),
        tags=[str(tag) for tag in config.pop("tags", None) or ()],
        start=dict(starts[0]) if starts else {},
        trials=dict(result["trials"]) if "trials" in result else None,
        chosen_on_validation=bool(result.get("chosen_on_validation")),
    )
    if summary.kind == "run":
        return [_scored_by(path, summary, manifest, config, result)]
    best = SweepFolder(path).best
    if not best.is_started:
        own = {key: value for key, value in config.items() if not key.startswith("search.")}
        return [replace(summary, config=own)]
    return [_scored_by(best.path, summary, skim_manifest(best), skim_config(best), result)]


def _scored_by(
    run: Path, summary: Summary, manifest: JsonObject, config: JsonObject, result: JsonObject
) -> Summary:
    """Add the run's data, and those of its keys that had an effect."""
    data = manifest["data"]
    # An ensemble's members would add a column for each key of each model.
    unused: tuple[str, ...] = ("tags", "model.members", "model.prepared_for.")
    if result.get("value") is not None and result.get("epochs") == 0:  # as for trees
        unused += ("hparams.",)
    used = {
        key: value
        for key, value in config.items()
        if not key.startswith(unused) or key.startswith("hparams.class_weights")
    }
    # A type that was inferred is then no different from the same type that was given.
    for role in ("inputs", "outputs"):
        for name, feature in data["features"][role].items():
            used.setdefault(f"problem.features.{name}.type", feature["name"])
    return replace(
        summary,
        config=used,
        scored_run=run,
        digest=str(data["digest"]),
        held_out=str(data.get("held_out") or ""),
        outputs=data["features"]["outputs"],
    )


def _state(job: Path, kind: str, result: JsonObject, starts: list[JsonObject]) -> State:
    """`result.json` says `interrupted` until a job ends, also if it never gets to say more."""
    status: State = result.get("status", "interrupted")
    if status not in STATES:
        raise ValueError(status)
    if status != "interrupted":
        return status
    if is_running(job):
        return "running"
    if kind == "run" and result.get("reason", UNFINISHED) != UNFINISHED:
        return "interrupted"
    if kind == "sweep" and (not starts or starts[-1].get("ended")):
        return "interrupted"
    # Only the user's own jobs on this machine can be asked whether they run.
    return "unfinished" if starts and starts[-1]["user"] != current_user() else "killed"


def _modified(path: Path) -> datetime:
    """Return when its config was written, for a folder that records no start."""
    file = path / "config.yaml"
    return datetime.fromtimestamp((file if file.exists() else path).stat().st_mtime, UTC)
