"""Plans a compression as an ordinary training run that starts from the source's weights."""

from collections.abc import Sequence
from pathlib import Path

from tpuexp.config.composition import compose_run
from tpuexp.config.experiment import Experiment
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides, format_value
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.prepare import prepare
from tpuexp.data.shards import Prepared
from tpuexp.data.sources import resolve_auto
from tpuexp.deploy.compression.measures import measure_run
from tpuexp.runs.earlier import has_members
from tpuexp.runs.identity import describe_file, locations
from tpuexp.runs.model_features import record_features
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

_RECORD = "compression.json"
_INITIAL_WEIGHTS = "initial.keras"
PLANNING_FILES = (_RECORD, _INITIAL_WEIGHTS)
_FINE_TUNING_RATE = 0.0002  # that of hparams=fine_tune_all
_MIN_EPOCHS = 3


class Compression:
    def __init__(
        self, source: RunFolder, out: RunFolder, request: JsonObject, changes: Sequence[str]
    ) -> None:
        """`request` has the method and its options; `changes` are the user's overrides."""
        if has_members(source.experiment()):
            raise UserError(f"{source.path} holds several models. Compress a run of one network.")
        self._source, self._out, self._request = source, out, dict(request)
        self._changes = list(changes)
        self._identity = {**request, "the run": describe_file(source.model_file)}
        self._check_changes()
        out.check_is_ours()
        if out.is_started:
            if not (stored := out.read(_RECORD)):
                raise UserError(f"{out.path} holds another run.", "Give -o a new folder.")
            out.refuse_differences(stored["request"], self._identity)

    def overrides(self) -> Overrides:
        """Return the run's overrides. For MorphNet, find the widths first, unless resuming."""
        request, is_pruning = self._request, self._request["method"] == "prune"
        own = ["hparams.train_batch_norm=true"]
        if is_pruning:
            values = {"start": 0.0, "sparsity": request["sparsity"], "pattern": request["pattern"]}
            own = [f"hparams.prune.{key}={value}" for key, value in values.items()]
            own.append(f"hparams.epochs={self._epochs_needed()}")
        own += self._fine_tuning_overrides()
        overrides = self._with_overrides(*own, f"hparams.initial_weights={self._source.path}")
        experiment = resolve_auto(compose_run(create_hydra().config_loader, overrides)).experiment
        prepared = self._same_data(experiment)
        if is_pruning:
            self._record()
            return overrides
        start = self._out.path / _INITIAL_WEIGHTS
        widths = self._out.read(_RECORD).get("conv_widths") if self._out.is_started else None
        widths = widths or self._run_morphnet(experiment, prepared, start)
        self._record(conv_widths=widths)
        narrow = f"hparams.conv_widths={format_value(widths)}", f"hparams.initial_weights={start}"
        return self._with_overrides(*own, *narrow)

    def measure(self, metric: str) -> tuple[dict[str, float], dict[str, float]]:
        """Measure the source and the finished run, record both, and return them in that order."""
        hardware = runtime.connect(self._out.experiment().trainer)
        with Task("Measuring"):
            before = measure_run(self._source, metric, hardware)
            after = measure_run(self._out, metric, hardware)
        self._record(metric=metric, before=before, after=after)
        return before, after

    def _record(self, **values: object) -> None:
        """Add values to `compression.json`."""
        kept = self._out.read(_RECORD) if self._out.is_started else {}
        content = kept | {"format": FORMAT, "request": self._identity, **values}
        atomic.write_json(self._out.path / _RECORD, content)

    def _epochs_needed(self) -> int:
        """No epoch is kept until pruning is done, so longer training would overfit."""
        result = self._source.read_result()
        assert result and result.best_epoch
        earlier = sum(int(stage["epochs"]) for stage in result.stages[:-1])
        needed = max(result.best_epoch - earlier, _MIN_EPOCHS)
        return min(needed, self._source.experiment().sized(result.examples).hparams.total_epochs)

    def _fine_tuning_overrides(self) -> list[str]:
        """Lower a learning rate that suits a head but would ruin the frozen blocks."""
        hparams = self._source.experiment().hparams
        if hparams.unfreeze == "all":
            return []
        rate = min(hparams.learning_rate, _FINE_TUNING_RATE)
        optimizer = "hparams.optimizer=adamw", "hparams.optimizer_options=null"
        return [*optimizer, f"hparams.learning_rate={rate}"]

    def _with_overrides(self, *own: str) -> Overrides:
        # Stages would reset the weights, and frozen blocks would keep their size.
        whole = "hparams.stages=null", "hparams.unfreeze=all"
        config = f"experiment={self._source.path / 'config.yaml'}"
        rules = f"problem.data_rules={self._source.experiment().problem.data_rules}"
        return Overrides.parse(
            [config, rules, *whole, *own, *self._changes, f"out={self._out.path}"]
        )

    def _check_changes(self) -> None:
        moved = locations(self._source.experiment())
        for key in Overrides.parse(self._changes).typed:
            is_reserved = key in ("hparams", "hparams.initial_weights", "hparams.conv_widths")
            section = key.partition(".")[0]
            is_allowed = (
                section in ("hparams", "trainer", "seed", "tags", "trackers") or key in moved
            )
            if is_reserved or not is_allowed:
                raise UserError(
                    f"compress cannot change {key}.",
                    "It can change seed, tags, hparams.*, trainer.*, and paths that have moved.",
                )

    def _same_data(self, experiment: Experiment) -> Prepared:
        if experiment.trainer.role() != "alone" or experiment.trainer.host_group():
            raise UserError("compress runs on one machine.", "Add trainer=cpu, or gpu.")
        experiment.trainer.check()
        experiment.model.fetch()
        prepared = prepare(experiment)
        if not prepared.is_data_of(self._source):
            raise UserError(
                f"The data has changed since {self._source.path} was trained.",
                "Its weights and its score belong to the old data. Train it again first.",
            )
        experiment.check_against(prepared.features)
        return prepared

    def _run_morphnet(self, experiment: Experiment, prepared: Prepared, start: Path) -> list[int]:
        hardware = runtime.connect(experiment.trainer)
        from tpuexp.deploy.compression.morphnet import Goal, reshape
        from tpuexp.training.session import Session

        goal = Goal(*(self._request[key] for key in ("cost", "budget", "strength")))
        widths = reshape(
            Session(hardware), experiment.sized(prepared.examples), prepared, goal, start
        )
        record_features(start, prepared.features)
        notify("Training the narrower network.")
        return widths
