"""Finds which channels of a network must be kept or removed together, and what each costs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

import numpy as np

from tpuexp.core.errors import UserError
from tpuexp.network.blocks import LayerCall, layer_calls
from tpuexp.training.costs import flops_per_weight
from tpuexp.typing import Array

if TYPE_CHECKING:
    import keras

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
    """The output channels of a convolution, and of all convolutions that are added to it."""

    width: int
    convolutions: list["keras.Layer"]
    scales: list["keras.Variable"] = field(default_factory=list)
    """The gammas of its BatchNorms."""
    is_fixed: bool = False
    """Whether it is added to something whose width cannot change."""
    merged_into: "Group | None" = None

    @property
    def root(self) -> "Group":
        return self.merged_into.root if self.merged_into else self


class Segment(NamedTuple):
    """A part of a tensor's last axis. Once flattened, its channels repeat for each pixel."""

    group: Group | None
    width: int
    repeats: int = 1


Layout = list[Segment]
Widths = Mapping[Group, int]


class Channels:
    """The channel groups of a plain or residual network of convolutions with BatchNorm."""

    def __init__(self, model: "keras.Model") -> None:
        self._calls = layer_calls(model)
        self._layouts: dict[int, Layout] = {}  # by the id of a tensor
        self._axes: dict[int, dict[int, Layout]] = {}  # by the id of a weight, and then its axis
        self._all_groups: list[Group] = []
        for call in self._calls:
            self._layouts[id(call.outputs[0])] = self._layout_after(call)
        self.groups = [g for g in self._all_groups if g is g.root and not g.is_fixed]
        for group in self.groups:
            if not group.scales:
                _reject(group.convolutions[0], "no BatchNorm with a scale follows it")
        if not self.groups:
            first = next((s for s in self._calls if s.weights), self._calls[0])
            _reject(first.operation, "the network has no Conv2D whose width could change")

    def width_of(self, convolution: "keras.Layer", widths: Widths) -> int:
        group = next(group for group in self._all_groups if convolution in group.convolutions).root
        return widths.get(group, group.width)

    def cost(self, widths: Widths, kind: Cost) -> int:
        if kind == "flops":
            uses = [pair for call in self._calls for pair in flops_per_weight(call)]
        else:
            uses = list({id(w): (w, 1) for call in self._calls for w in call.weights}.values())
        return sum(each * self._size(weight, widths) for weight, each in uses)

    def marginal_costs(self, widths: Widths, kind: Cost) -> list[int]:
        """Return, for each group, the cost of one more channel in all the layers it affects."""
        now = self.cost(widths, kind)
        return [self.cost({**widths, g: widths[g] + 1}, kind) - now for g in self.groups]

    def resized(
        self, weight: "keras.Variable", old: Array, fresh: Array, kept: Mapping[Group, list[int]]
    ) -> Array:
        """Return a weight's values for the `kept` channels, where -1 stands for a new channel.

        A new channel takes its values from `fresh`, and the weights that read it start at zero.
        """
        sources = [np.arange(size) for size in old.shape]
        axes = self._axes.get(id(weight), {})
        for axis, layout in axes.items():
            sources[axis] = _positions(layout, kept)
        values = old[np.ix_(*sources)]
        for axis, positions in enumerate(sources):
            is_new: tuple[slice | Array, ...] = (*[slice(None)] * axis, positions < 0)
            # A depthwise kernel has only one such axis, since its inputs are its outputs too.
            is_input = axis == old.ndim - 2 and len(axes) == 2
            values[is_new] = 0 if is_input else fresh[is_new]
        return values

    def _size(self, weight: "keras.Variable", widths: Widths) -> int:
        shape = list(weight.shape)
        for axis, layout in self._axes.get(id(weight), {}).items():
            shape[axis] = sum(
                repeats * (widths.get(group.root, width) if group else width)
                for group, width, repeats in layout
            )
        return math.prod(shape)

    def _layout_after(self, call: LayerCall) -> Layout:
        layer, kind = call.operation, call.kind
        given = [self._layouts.get(id(tensor)) or _fixed_layout(tensor) for tensor in call.inputs]
        if kind != "Conv2D" and not any(segment.group for layout in given for segment in layout):
            return _fixed_layout(call.outputs[0])
        if any(id(weight) in self._axes for weight in call.weights):
            _reject(layer, "it is called twice")
        if getattr(layer, "data_format", "channels_last") != "channels_last":
            _reject(layer, "its data format is channels_first")
        if kind in ("Conv2D", "Dense"):
            return self._layout_after_kernel(call, given[0])
        if kind == "Add":
            return _layout_after_add(layer, given)
        if kind == "Flatten" and len(given[0]) == 1:
            pixels = math.prod(call.inputs[0].shape[1:-1])
            return [given[0][0]._replace(repeats=pixels * given[0][0].repeats)]
        if kind == "Concatenate" and len(call.outputs[0].shape) == 2:
            return [segment for layout in given for segment in layout]
        is_depthwise = kind == "DepthwiseConv2D" and layer.depth_multiplier == 1
        if kind == "BatchNormalization" and layer.axis in (-1, len(call.inputs[0].shape) - 1):
            if layer.scale and len(call.inputs[0].shape) == 4 and given[0][0].group:
                given[0][0].group.root.scales.append(layer.gamma)
        elif kind not in _CHANNELWISE and not is_depthwise:
            _reject(layer, "it ties channels together in a way that MorphNet does not follow")
        for weight in call.weights:
            self._axes[id(weight)] = {-2 if len(weight.shape) > 1 else -1: given[0]}
        return given[0]

    def _layout_after_kernel(self, call: LayerCall, given: Layout) -> Layout:
        layer, made = call.operation, _fixed_layout(call.outputs[0])
        if call.kind == "Conv2D":
            if layer.groups != 1:
                _reject(layer, "it is a grouped convolution")
            self._all_groups.append(Group(layer.filters, [layer]))
            made = [Segment(self._all_groups[-1], layer.filters)]
        for weight in call.weights:
            self._axes[id(weight)] = {-1: made} | ({-2: given} if len(weight.shape) > 1 else {})
        return made


def _layout_after_add(layer: "keras.Layer", layouts: Sequence[Layout]) -> Layout:
    if any(len(layout) > 1 or layout[0][1:] != layouts[0][0][1:] for layout in layouts):
        _reject(layer, "it adds tensors whose channels do not pair up")
    first, *others = dict.fromkeys(group.root for ((group, _, _),) in layouts if group)
    first.is_fixed |= any(group is None for ((group, _, _),) in layouts)
    for other in others:
        other.merged_into = first
        first.scales += other.scales
        first.is_fixed |= other.is_fixed
    return [layouts[0][0]._replace(group=first)]


def _positions(layout: Layout, kept: Mapping[Group, list[int]]) -> Array:
    parts, start = [], 0
    for group, width, repeats in layout:
        own = np.array(kept.get(group.root, range(width)) if group else range(width))
        pixels = start + width * np.arange(repeats)[:, None]
        parts.append(np.where(own < 0, -1, pixels + own).ravel())
        start += width * repeats
    return np.concatenate(parts)


def _fixed_layout(tensor: "keras.KerasTensor") -> Layout:
    return [Segment(None, tensor.shape[-1] or 1)]


def _reject(layer: "keras.Layer", why: str) -> NoReturn:
    raise UserError(
        f"MorphNet cannot handle the layer {layer.name} ({type(layer).__name__}): {why}.",
        "It supports plain and residual networks of convolutions with BatchNorm.",
        "--method prune works on any network.",
    )
