"""The model `boosted_trees`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from tpuexp import InputFeature, Learner, TrainingData, TrainingRun, UserError, register
from tpuexp.typing import Tensor

from ...features.scalar.category import CategoryInput
from .columns import INPUT_TYPES

Share = Annotated[float, Interval(gt=0, le=1)]
NonNegative = Annotated[float, Ge(0)]


@register("boosted_trees")
class BoostedTrees(Learner):
    """Gradient-boosted trees for tables, which LightGBM trains."""

    accepts = INPUT_TYPES

    learning_rate: Share | None = None
    """By default 0.05, and up to 0.2 for many classes."""
    num_iterations: Annotated[int, Ge(1)] = 3000
    """The most rounds of boosting."""
    early_stopping_rounds: Annotated[int, Ge(0)] = 50
    """With 0, all iterations are kept."""
    num_leaves: Annotated[int, Interval(ge=2, le=16_384)] = 31
    """The most leaves in a tree."""
    max_depth: Annotated[int, Ge(1)] | None = None
    """The greatest depth of a tree."""
    min_data_in_leaf: Annotated[int, Ge(1)] = 5
    """The fewest examples in a leaf."""
    min_sum_hessian_in_leaf: NonNegative = 0.001
    """The least sum of the loss's second derivatives in a leaf."""
    min_gain_to_split: NonNegative = 0.0
    """The least gain for which a node is split."""
    lambda_l1: NonNegative = 0.0
    """The L1 penalty on the leaves' values."""
    lambda_l2: NonNegative = 1.0
    """The L2 penalty on the leaves' values."""
    path_smooth: NonNegative = 0.0
    """How strongly a small leaf is drawn towards its parent's value."""
    feature_fraction: Share = 1.0
    """The share of the columns that each tree may use."""
    feature_fraction_bynode: Share = 0.4
    """The share of a tree's columns that each node may use."""
    bagging_fraction: Share = 0.8
    """The share of the examples that each round trains on."""
    extra_trees: bool = False
    """Whether a split tries only one random threshold for each column."""
    max_bin: Annotated[int, Interval(ge=4, le=65_535)] = 255
    """The most bins that a column's numbers are put in."""
    cat_smooth: NonNegative = 10.0
    """How strongly the statistics of a rare category are smoothed."""
    cat_l2: NonNegative = 10.0
    """The further L2 penalty in a split by categories."""
    min_data_per_group: Annotated[int, Gt(0)] = 100
    """The fewest examples in a group of categories."""
    max_cat_to_onehot: Annotated[int, Gt(0)] = 4
    """With up to this many categories, a split sets one against the others."""
    max_cat_threshold: Annotated[int, Gt(0)] = 32
    """The most categories that a split singles out."""
    target_statistics: bool | Literal["auto"] = "auto"
    """Whether columns of many codes also give each value's count and mean label.

    With auto, the trees are fitted both ways, and the lower validation loss decides.
    """
    target_pairs: Annotated[int, Ge(0)] = 45
    """The most pairs of such columns that give them too."""

    def default_search(self) -> str:
        return "boosted_trees"

    def adapt(self, inputs: Mapping[str, InputFeature]) -> Mapping[str, InputFeature]:
        """Keep even the rarest categories apart, since one row's label says much of its value."""
        return {
            name: replace(feature, min_count=feature.min_count or 1)
            if isinstance(feature, CategoryInput)
            else feature
            for name, feature in inputs.items()
        }

    def keras_layers(self) -> Sequence[type]:
        from .layers import Lookup, Trees

        return [Lookup, Trees]

    def fit(self, data: TrainingData, run: TrainingRun) -> Mapping[str, Tensor]:
        try:
            from .boosting import Boosting
        except OSError as error:  # its wheels do not bring OpenMP along
            raise UserError(
                f"LightGBM cannot be loaded: {str(error).splitlines()[0]}",
                "Install OpenMP, as with `apt install libgomp1` or `brew install libomp`.",
            ) from error

        # Every output is checked before the first is fitted.
        outputs = {name: Boosting(self, data, name, run) for name in data.features.outputs}
        return {name: boosting.scores() for name, boosting in outputs.items()}
