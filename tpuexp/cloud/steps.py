"""What a run would give a TPU to compile, in shapes alone: no example is read."""

import re
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.stages import Stage
from tpuexp.data.batches import TrainingBatches
from tpuexp.data.shards import Prepared
from tpuexp.data.views import FLIPS
from tpuexp.errors import UserError, first_line
from tpuexp.training.frozen_outputs import BATCH_PER_REPLICA
from tpuexp.training.session import Session

TRAIN, EVAL, BACKBONE = "train step", "eval step", "frozen backbone"


class Uncompilable(UserError):
    @classmethod
    def of(cls, what: str, error: BaseException, layers: Iterable[Any] = ()) -> "Uncompilable":
        text = re.sub(r"\x1b\[\d+m", "", str(error))
        layer = _layer_of_node(text, layers) or _layer_that_raised(error)
        op = re.search(r"on XLA_\w+: (\w+)", text)
        said = re.sub(r"^(Exception encountered when calling .*\s+)+", "", text)
        cause = f"XLA has no {op[1]} op." if op else first_line(ValueError(said or repr(error)))
        place = f"Layer {layer.name} ({type(layer).__name__}): " if layer else ""
        return cls(
            f"The {what} does not compile for a TPU.",
            place + cause,
            "Use keras.ops with static shapes there, or move that work into the feature's parse().",
        )


@dataclass(frozen=True)
class Pass:
    """A function of a batch that changes no weights."""

    function: Callable[[Any], Any]
    batch: Any


class Steps:
    def __init__(
        self, hardware: Hardware, experiment: Experiment, prepared: Prepared, stage: Stage
    ) -> None:
        session = Session(hardware)
        session.build(experiment, prepared, stage.number)
        self.bench = session.bench_for(experiment, prepared, stage)
        self._features, self._flips = self.bench.network.features, FLIPS[stage.hparams.test_flips]
        batches = TrainingBatches(prepared.splits["train"], 2, stage.hparams.augment, {})
        self._specs = batches.dataset(0).element_spec
        is_cached = not self.bench.objective.views.frozen
        self._cached = self.bench.network.frozen if is_cached else {}

    @property
    def layers(self) -> list[Any]:
        network = self.bench.network
        return [*network.whole._flatten_layers(), *network.trained._flatten_layers()]

    def training_batch(self, rows: int) -> Any:
        weights = {name: tf.TensorSpec([rows]) for name in self._features.outputs}
        return self._labelled_batch(rows) | {"weights": weights}

    def passes(self, rows: int, replicas: int) -> dict[str, Pass]:
        batch = self._labelled_batch(rows)
        batch |= {"flipped": [batch["inputs"] for _ in self._flips[1:]]} if self._flips[1:] else {}
        passes = {EVAL: Pass(self.bench.objective.score, batch)}
        if self._cached:
            inputs = self._group("inputs", BATCH_PER_REPLICA * replicas)
            passes[BACKBONE] = Pass(self._frozen, {name: inputs[name] for name in self._cached})
        return passes

    def _frozen(self, inputs: Any) -> Any:
        return {name: part(inputs[name], training=False) for name, part in self._cached.items()}

    def _labelled_batch(self, rows: int) -> Any:
        kept = {n: tf.TensorSpec([rows, *p.output.shape[1:]]) for n, p in self._cached.items()}
        inputs = self._group("inputs", rows) | kept
        return {"inputs": inputs, "targets": self._group("targets", rows)}

    def _group(self, group: str, rows: int) -> dict[str, Any]:
        features = self._features.inputs if group == "inputs" else self._features.outputs
        return {
            name: tf.TensorSpec([rows, *features[name].shape], spec.dtype)
            for name, spec in self._specs[group].items()
        }


def _layer_of_node(message: str, layers: Iterable[Any]) -> Any:
    """TensorFlow names the op's scopes, each a layer's name to which it may have added a number."""
    by_name = {layer.name: layer for layer in layers if not isinstance(layer, keras.Model)}
    node = re.search(r"\{\{node ([^}\s]+)", message)
    for scope in reversed(node[1].split("/")[:-1] if node else []):
        if layer := by_name.get(re.sub(r"_\d+$", "", scope)) or by_name.get(scope):
            return layer
    return None


def _layer_that_raised(error: BaseException | None) -> Any:
    while error is not None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Layer) and not isinstance(owner, keras.Model):
                return owner
        error = error.__cause__ or error.__context__
    return None
