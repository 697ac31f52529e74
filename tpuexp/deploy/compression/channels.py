"""Which channels of a network must stay or go together, and what each of them costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tpuexp.core.errors import UserError
from tpuexp.network.blocks import LayerCall, layer_calls
from tpuexp.training.costs import flops_a_weight

Cost = Literal["flops", "parameters"]

# These treat each channel by itself, and take any number of them.
_CHANNELWISE = {
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Relu", "Relu6", "Silu", "Gelu", "HardSilu"),
    *("MaxPooling2D", "AveragePooling2D", "GlobalAveragePooling2D", "GlobalMaxPooling2D"),
    *("ZeroPadding2D", "Cropping2D", "UpSampling2D", "Identity"),
    *("Dropout", "SpatialDropout2D", "GaussianNoise"),
}


@dataclass(eq=False)
class Group:
    """The channels of a convolution, and of all that are added to it."""

    width: int
    convolutions: list[Any]
    scales: list[Any] = field(default_factory=list)
    """The gammas of its BatchNorms."""
    is_pinned: bool = False
    """Whether it is added to something whose width cannot change."""
    joined_to: "Group | None" = None

    @property
    def root(self) -> "Group":
        return self.joined_to.root if self.joined_to else self


class Stretch(NamedTuple):
    """A part of a tensor's last axis. Once flattened, its channels repeat for each pixel."""

    group: Group | None
    width: int
    repeats: int = 1


Layout = list[Stretch]
Widths = Mapping[Group, int]


class Channels:
    """Of a plain or residual network of convolutions with BatchNorm. Any other is refused."""

    def __init__(self, model: Any) -> None:
        self._steps = layer_calls(model)
        self._layouts: dict[int, Layout] = {}
        self._axes: dict[int, dict[int, Layout]] = {}
        self._made: list[Group] = []
        for step in self._steps:
            self._layouts[id(step.outputs[0])] = self._layout_after(step)
        self.groups = [g for g in self._made if g is g.root and not g.is_pinned]
        for group in self.groups:
            if not group.scales:
                _refuse(group.convolutions[0], "no BatchNorm with a scale follows it")
        if not self.groups:
            first = next((s for s in self._steps if s.weights), self._steps[0])
            _refuse(first.operation, "the network has no Conv2D whose width could change")

    def width_of(self, convolution: Any, widths: Widths) -> int:
        group = next(group for group in self._made if convolution in group.convolutions).root
        return widths.get(group, group.width)

    def cost(self, widths: Widths, kind: Cost) -> int:
        if kind == "flops":
            uses = [pair for step in self._steps for pair in flops_a_weight(step)]
        else:
            uses = list({id(w): (w, 1) for step in self._steps for w in step.weights}.values())
        return sum(each * self._size(weight, widths) for weight, each in uses)

    def costs_a_channel(self, widths: Widths, kind: Cost) -> list[int]:
        """By group, what one channel more would add, in the layers before it and after it."""
        now = self.cost(widths, kind)
        return [self.cost({**widths, g: widths[g] + 1}, kind) - now for g in self.groups]

    def carried(
        self, weight: Any, old: NDArray[Any], fresh: NDArray[Any], kept: Mapping[Group, list[int]]
    ) -> NDArray[Any]:
        """A weight's values for the `kept` channels, in which -1 is a new one.

        A new channel starts as in `fresh`, and the old ones do not listen to it yet.
        """
        sources = [np.arange(size) for size in old.shape]
        for axis, layout in self._axes.get(id(weight), {}).items():
            sources[axis] = _positions(layout, kept)
        values = old[np.ix_(*sources)]
        for axis, positions in enumerate(sources):
            is_new: Any = (*[slice(None)] * axis, positions < 0)
            is_input = axis == old.ndim - 2 and self._has_outputs(weight)
            values[is_new] = 0 if is_input else fresh[is_new]
        return values

    def _has_outputs(self, weight: Any) -> bool:
        """A depthwise kernel's input channels are its outputs too."""
        return len(self._axes.get(id(weight), ())) == 2

    def _size(self, weight: Any, widths: Widths) -> int:
        shape = list(weight.shape)
        for axis, layout in self._axes.get(id(weight), {}).items():
            shape[axis] = sum(
                repeats * (widths.get(group.root, width) if group else width)
                for group, width, repeats in layout
            )
        return math.prod(shape)

    def _layout_after(self, step: LayerCall) -> Layout:
        layer, kind = step.operation, step.kind
        given = [self._layouts.get(id(tensor)) or _fixed(tensor) for tensor in step.inputs]
        if kind == "Conv2D" or any(stretch.group for layout in given for stretch in layout):
            if any(id(weight) in self._axes for weight in step.weights):
                _refuse(layer, "it is called twice")
            if getattr(layer, "data_format", "channels_last") != "channels_last":
                _refuse(layer, "its channels come first")
        else:
            return _fixed(step.outputs[0])
        if kind in ("Conv2D", "Dense"):
            return self._mixed(step, given[0])
        if kind == "Add":
            return _added(layer, given)
        if kind == "Flatten" and len(given[0]) == 1:
            pixels = math.prod(step.inputs[0].shape[1:-1])
            return [given[0][0]._replace(repeats=pixels * given[0][0].repeats)]
        if kind == "Concatenate" and len(step.outputs[0].shape) == 2:
            return [stretch for layout in given for stretch in layout]
        if kind == "BatchNormalization" and layer.axis in (-1, len(step.inputs[0].shape) - 1):
            if layer.scale and len(step.inputs[0].shape) == 4 and given[0][0].group:
                given[0][0].group.root.scales.append(layer.gamma)
        elif kind not in _CHANNELWISE and not (
            kind == "DepthwiseConv2D" and layer.depth_multiplier == 1
        ):
            _refuse(layer, "it ties channels together in a way that MorphNet does not follow")
        for weight in step.weights:
            self._axes[id(weight)] = {-2 if len(weight.shape) > 1 else -1: given[0]}
        return given[0]

    def _mixed(self, step: LayerCall, given: Layout) -> Layout:
        layer, made = step.operation, _fixed(step.outputs[0])
        if step.kind == "Conv2D":
            if layer.groups != 1:
                _refuse(layer, "it is a grouped convolution")
            self._made.append(Group(layer.filters, [layer]))
            made = [Stretch(self._made[-1], layer.filters)]
        for weight in step.weights:
            self._axes[id(weight)] = {-1: made} | ({-2: given} if len(weight.shape) > 1 else {})
        return made


def _added(layer: Any, layouts: Sequence[Layout]) -> Layout:
    if any(len(layout) > 1 or layout[0][1:] != layouts[0][0][1:] for layout in layouts):
        _refuse(layer, "it adds tensors whose channels do not pair up")
    first, *others = dict.fromkeys(group.root for ((group, _, _),) in layouts if group)
    first.is_pinned |= any(group is None for ((group, _, _),) in layouts)
    for other in others:
        other.joined_to = first
        first.scales += other.scales
        first.is_pinned |= other.is_pinned
    return [layouts[0][0]._replace(group=first)]


def _positions(layout: Layout, kept: Mapping[Group, list[int]]) -> NDArray[Any]:
    parts, start = [], 0
    for group, width, repeats in layout:
        own = np.array(kept.get(group.root, range(width)) if group else range(width))
        pixels = start + width * np.arange(repeats)[:, None]
        parts.append(np.where(own < 0, -1, pixels + own).ravel())
        start += width * repeats
    return np.concatenate(parts)


def _fixed(tensor: Any) -> Layout:
    return [Stretch(None, tensor.shape[-1] or 1)]


def _refuse(layer: Any, why: str) -> NoReturn:
    raise UserError(
        f"MorphNet stops at the layer {layer.name} ({type(layer).__name__}): {why}.",
        "It takes plain and residual networks of convolutions with BatchNorm.",
        "--method prune takes any network.",
    )
