"""The contract of a learner: a model that is fitted by its own method, not by gradient descent."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from tpuexp.catalog.callback import TrainingRun
from tpuexp.catalog.feature import Features
from tpuexp.catalog.model import Graph, Model
from tpuexp.core.errors import ConfigError
from tpuexp.typing import Array, Tensor


class TrainingData(Protocol):
    """The prepared data that a `Learner` is fitted to."""

    @property
    def features(self) -> Features:
        """The inputs and outputs, with the statistics of the training split."""

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """A symbolic Keras tensor for each input, on which to build the fitted model."""

    def arrays(
        self, split: Literal["train", "validation"], output: str | None = None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return a split's inputs and targets by feature name, encoded as a network gets them.

        The whole split is held in memory. Examples that lack a label are left out: any label, or
        only that of `output`. With `problem.train_on_validation`, the training examples end with
        the validation examples.
        """

    def weights(self, split: Literal["train", "validation"], output: str) -> Array:
        """Return how much each example of `arrays(split, output)` counts in that output's loss.

        This is its row's weight in `problem.sample_weight`, scaled to a mean of 1, times its
        class's in `hparams.class_weights`.
        """


@dataclass(kw_only=True)
class Learner(Model):
    """A model with a fitting method of its own, such as ridge regression or a tree.

    Users choose it with `model=NAME`. It hands its fit back as Keras layers, so its runs are
    evaluated, reported, exported and served like any other.
    """

    @abstractmethod
    def fit(self, data: TrainingData, run: TrainingRun) -> Mapping[str, Tensor]:
        """Fit the data, and return each output's raw scores as a function of `data.inputs`.

        Raw scores are what the output's head would give: logits for classes, and standardized
        values for numbers.
        """

    def build(self, graph: Graph) -> Tensor:
        """Refuse, since a learner has no network before it is fitted."""
        raise ConfigError(
            f"Model {self.name} is not trained by gradient descent, which this command needs.",
            key="model",
        )

    def default_search(self) -> str:
        """Refuse a bare `-m`, since the default spaces hold hparams that a learner does not use."""
        raise ConfigError(
            f"Model {self.name} has no default search space.",
            "Name the keys to search, as in model.KEY=1,2,3.",
            key="search",
        )
