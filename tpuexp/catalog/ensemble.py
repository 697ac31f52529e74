"""The model of an ensemble's run. It is not registered, since no config can train one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpuexp.catalog.callback import TrainingRun
from tpuexp.catalog.feature import InputFeature
from tpuexp.catalog.learner import Learner, TrainingData
from tpuexp.catalog.model import Model
from tpuexp.core.errors import ConfigError
from tpuexp.typing import JsonObject, Tensor


class EnsembleMember(NamedTuple):
    run: str
    weight: float
    model: Model


@dataclass(kw_only=True)
class Ensemble(Learner):
    name = "ensemble"

    members: Sequence[EnsembleMember]
    prepared_for: Model
    """The model for which the ensemble's own data is prepared."""

    def fit(self, data: TrainingData, run: TrainingRun) -> Mapping[str, Tensor]:
        raise cannot_train()

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        return self.prepared_for.adapt(inputs)

    def keras_layers(self) -> Sequence[type]:
        return [layer for member in self.members for layer in member.model.keras_layers()]

    def models(self) -> list[Model]:
        """Return the registered models that it needs. A member may be an ensemble itself."""
        own = [self.prepared_for, *(member.model for member in self.members)]
        return [
            m for model in own for m in (model.models() if isinstance(model, Ensemble) else [model])
        ]

    def to_config(self) -> JsonObject:
        members = [
            member._asdict() | {"model": member.model.to_config()} for member in self.members
        ]
        return {
            "name": self.name,
            "members": members,
            "prepared_for": self.prepared_for.to_config(),
        }


def cannot_train() -> ConfigError:
    return ConfigError(
        "An ensemble cannot be trained.",
        "Train its members, and join them with `tpuexp ensemble RUN... -o DIR`.",
        key="model",
    )
