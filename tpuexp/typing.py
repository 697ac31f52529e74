"""Type aliases for annotations, in tpuexp and in plugins. Importing them loads no library."""

from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypeAlias, TypedDict

Tensor: TypeAlias = Any
"""A tensor of the Keras backend in use. TensorFlow's and JAX's share no base class."""

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    Array = Any
    """A NumPy array of any dtype."""

JsonObject: TypeAlias = dict[str, Any]
"""A mapping as JSON or YAML holds it, before its values have been validated."""

Folding: TypeAlias = Literal["stratified", "random", "group", "time"]
"""The ways in which `problem.folds` can divide the examples."""

Inputs: TypeAlias = dict[str, Tensor]
"""A batch's values for each input feature, by name. In a wide table, many may share one tensor."""


class Batch(TypedDict):
    """The tensors of one batch. Each group is keyed by the name of a feature."""

    inputs: Inputs
    targets: NotRequired[dict[str, Tensor]]
    """Absent if the split has no labels."""
    known: NotRequired[dict[str, Tensor]]
    """For outputs with missing labels: 1 for each example that has a label, and 0 otherwise."""
    weights: NotRequired[dict[str, Tensor]]
    """In training, each example's share of the loss. Padding has a weight of 0."""
    flipped: NotRequired[list[Inputs]]
    """In evaluation, further views of the inputs, whose scores are averaged in."""
    mixing: NotRequired[dict[str, Tensor]]
    """If mixup or cutmix is left to the training step: the random parameters drawn for it."""
    class_weights: NotRequired[dict[str, Tensor]]
    """With `mixing`: each example's class weight, which the step blends into `weights`."""
    ids: NotRequired[Tensor]
    """The examples' ids, in a training batch that is read again for inspection."""
