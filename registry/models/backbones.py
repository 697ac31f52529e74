"""The ImageNet backbones of `keras.applications`: their weights, pixel scaling and input."""

from __future__ import annotations

import os
import zipfile
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np

import tpuexp
from tpuexp import ConfigError, Features, Graph, Location, Model, UserError, notify, register
from tpuexp.typing import Tensor

from ..lazy import keras, layers, ops
from .inputs import has_generated_output, inputs_of_type, with_other_inputs

Scaling = Literal["none", "unit", "symmetric", "torch", "caffe"]

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CAFFE_BGR_MEAN = (103.939, 116.779, 123.68)
_FOLDER = "tensorflow/keras-applications"
_NO_TOP = "weights_tf_dim_ordering_tf_kernels_notop.h5"


@dataclass(frozen=True)
class Application:
    """One of `keras.applications`."""

    name: str
    scaling: Scaling
    """How it expects the pixels to be scaled. It is `none` if it scales them itself."""
    weights_path: str
    """Where on Google's storage Keras looks for its ImageNet weights."""

    @property
    def url(self) -> str:
        return f"https://storage.googleapis.com/{self.weights_path}"


@dataclass(kw_only=True)
class Backbone(Model):
    """An ImageNet network from Keras, with downloaded, given or random weights."""

    needs = ("image",)
    min_side: ClassVar[int] = 32

    weights: Annotated[str, Location(keywords=("imagenet", "none"))] = "imagenet"
    """`imagenet`, `none` for random weights, or a file."""
    scaling: Literal["auto"] | Scaling = "auto"
    """How pixels are scaled. `auto` is what the network's own weights expect."""

    @abstractmethod
    def application(self) -> Application: ...

    def default_hparams(self, features: Features) -> str:
        if self.weights == "none":
            return "from_scratch"
        return "linear_probe" if has_generated_output(features) else "transfer"

    def fetch(self) -> None:
        if self.weights == "imagenet":
            # It goes into Keras's own folder, where it finds the file and checks its hash.
            folder = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "models"
            url = self.application().url
            hints = [
                "Give a copy of the ImageNet weights with model.weights=FILE, "
                "or train from scratch with model.weights=none.",
                "This works with no network: tpuexp problem=digits -m",
            ]
            tpuexp.download(url, to=folder / url.rpartition("/")[2], hints=hints)
        elif self.weights != "none":
            self._check_file()

    def build(self, graph: Graph) -> Tensor:
        name, *others = inputs_of_type(graph.features, "image")
        if others:
            raise ConfigError(f"Model {self.name} takes one image, not {1 + len(others)}.")
        network = self._load_saved() if self._is_saved_backbone else self._from_keras()
        image = self._fit_to_backbone(graph.inputs[name], network)
        pixels = _scale_pixels(image, self._scaling(network))
        pooled = graph.backbone(network, pixels, pretrained=self.weights != "none")
        return with_other_inputs(graph, {name: pooled})

    def fix_loaded_weights(self, network: keras.Model) -> None:
        """Correct the network after a weights file, and not Keras's own download, is loaded."""

    @property
    def _is_saved_backbone(self) -> bool:
        return self.weights.lower().endswith(".keras")

    def _check_file(self) -> None:
        file = Path(self.weights)
        if "://" in self.weights:
            raise UserError(f"model.weights must be a file on this machine, not {self.weights}.")
        if not file.is_file() or file.suffix.lower() not in (".keras", ".h5", ".hdf5"):
            problem = "is not a .keras or .h5 file" if file.exists() else "does not exist"
            raise ConfigError(
                f"model.weights: {file} {problem}.",
                "It takes imagenet, none, a weights file (.h5) or a saved backbone (.keras).",
                key="model.weights",
            )

    def _from_keras(self) -> keras.Model:
        name = self.application().name
        weights = "imagenet" if self.weights == "imagenet" else None
        build = getattr(keras.applications, name)
        network = build(include_top=False, weights=weights, input_shape=(None, None, 3))
        if self.weights not in ("imagenet", "none"):
            try:
                network.load_weights(self.weights)
            except (OSError, ValueError, KeyError) as error:
                raise ConfigError(
                    f"{self.weights} does not hold weights for {name} without its classifier.",
                    f"Keras says: {str(error).strip().splitlines()[0][:200]}",
                    "Check model.variant, or give the whole backbone as a .keras file.",
                    key="model.weights",
                ) from error
            self.fix_loaded_weights(network)
        return network

    def _load_saved(self) -> keras.Model:
        if self.weights.endswith(".keras") and not zipfile.is_zipfile(self.weights):
            raise ConfigError(  # Keras would say that the file is not found
                f"{self.weights} is not a backbone: it is damaged, cut short or no Keras model.",
                "Copy it again, or save the backbone with Keras's `model.save`.",
                key="model.weights",
            )
        try:
            network = keras.saving.load_model(self.weights, compile=False, safe_mode=True)
            (given,), (result,) = network.inputs, network.outputs
            if len(given.shape) != 4 or len(result.shape) not in (2, 4):
                raise ValueError(f"it maps {given.shape} to {result.shape}")
        except Exception as error:  # Keras, zipfile and h5py each raise their own types.
            raise ConfigError(
                f"{self.weights} is not a backbone from one image to a feature map or vector.",
                f"Cause: {str(error).strip().splitlines()[0][:200]}",
                key="model.weights",
            ) from error
        notify(f"Backbone: {network.name}, as saved in {self.weights}")
        return network

    def _scaling(self, network: keras.Model) -> Scaling:
        if self.scaling != "auto":
            return self.scaling
        if not self._is_saved_backbone:
            return self.application().scaling
        if not _has_own_scaling(network):
            notify(
                f"{self.weights} has no layer that scales pixels, and gets them as 0 to 255. "
                "If it expects otherwise, set model.scaling to unit, symmetric, torch or caffe.",
                warning=True,
            )
        return "none"

    def _fit_to_backbone(self, image: Tensor, network: keras.Model) -> Tensor:
        _, height, width, channels = network.inputs[0].shape
        side = image.shape[1]
        if not self._is_saved_backbone:
            height = width = max(side, self.min_side)
        if (height or side, width or side) != (side, side):
            notify(f"Images are resized from {side} to {height}×{width} pixels for the backbone.")
            image = layers.Resizing(height, width, name="to_backbone_size")(image)
        if channels not in (None, image.shape[-1]):
            if image.shape[-1] != 1:
                raise ConfigError(
                    f"{self.weights} takes {channels} channels, not {image.shape[-1]}."
                )
            image = layers.Concatenate(name="to_colour")([image] * channels)
        return image


def _has_own_scaling(network: keras.Model) -> bool:
    """Return whether anything but padding comes before the first convolution."""
    first = next(
        operation
        for operation in getattr(network, "operations", network.layers)
        if type(operation).__name__ not in ("InputLayer", "ZeroPadding2D", "Resizing")
    )
    if hasattr(first, "layers"):
        return _has_own_scaling(first)
    return "Conv" not in type(first).__name__


def _scale_pixels(pixels: Tensor, scaling: Scaling) -> Tensor:
    if scaling == "none":
        return pixels
    if scaling == "caffe":
        pixels = ops.flip(pixels, axis=-1)
    scale, offset = {
        "unit": (1 / 255, 0.0),
        "symmetric": (1 / 127.5, -1.0),
        "torch": standardizing(_IMAGENET_MEAN, _IMAGENET_DEVIATION),
        "caffe": ([1.0] * 3, [-mean for mean in _CAFFE_BGR_MEAN]),
    }[scaling]
    return layers.Rescaling(scale, offset, name="pixel_scaling")(pixels)


def standardizing(means: Sequence[float], deviations: Sequence[float]) -> list[list[float]]:
    """Return the scales and offsets for pixels of 0 to 255, given statistics of 0 to 1."""
    offsets = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
    return [[1 / (255 * deviation) for deviation in deviations], offsets]


@register("efficientnet")
class EfficientNet(Backbone):
    """EfficientNet B0 to B7, and EfficientNetV2."""

    variant: Literal[
        "b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7",
        "v2b0", "v2b1", "v2b2", "v2b3", "v2s", "v2m", "v2l",
    ] = "b0"  # fmt: skip
    """The size and version of the network."""

    def application(self) -> Application:
        path = f"keras-applications/efficientnet{self.variant}_notop.h5"
        if self.variant.startswith("v2"):
            path = f"{_FOLDER}/efficientnet_v2/efficientnetv2-{self.variant[2:]}_notop.h5"
        return Application(f"EfficientNet{self.variant.upper()}", "none", path)

    def fix_loaded_weights(self, network: keras.Model) -> None:
        # The published file holds deviations where variances belong. Keras makes up for that with
        # an extra layer, but only when it downloads the file itself.
        for layer in network.layers:
            if type(layer).__name__ == "Normalization" and layer.weights:
                mean, variance, count = layer.get_weights()
                if np.allclose(variance, _IMAGENET_DEVIATION, atol=1e-4):
                    layer.set_weights([mean, np.square(variance), count])
                    layer.finalize_state()


@register("resnet")
class ResNet(Backbone):
    """ResNet-50, -101 and -152, and their V2."""

    variant: Literal[50, 101, 152, "50v2", "101v2", "152v2"] = 50
    """The number of layers, with v2 for the second version."""

    def application(self) -> Application:
        variant = str(self.variant)
        scaling: Scaling = "symmetric" if variant.endswith("v2") else "caffe"
        path = f"{_FOLDER}/resnet/resnet{variant}_{_NO_TOP}"
        return Application(f"ResNet{variant.upper()}", scaling, path)


@register("mobilenet")
class MobileNet(Backbone):
    """MobileNet V1, V2 and V3: the fastest on a CPU or a phone."""

    variant: Literal["v1", "v2", "v3small", "v3large"] = "v2"
    """The version of the network."""

    def application(self) -> Application:
        if self.variant == "v1":
            path = f"{_FOLDER}/mobilenet/mobilenet_1_0_224_tf_no_top.h5"
            return Application("MobileNet", "symmetric", path)
        if self.variant == "v2":
            file = "mobilenet_v2_weights_tf_dim_ordering_tf_kernels_1.0_224_no_top.h5"
            return Application("MobileNetV2", "symmetric", f"{_FOLDER}/mobilenet_v2/{file}")
        size = self.variant[2:]
        file = f"weights_mobilenet_v3_{size}_224_1.0_float_no_top_v2.h5"
        return Application(f"MobileNetV3{size.title()}", "none", f"{_FOLDER}/mobilenet_v3/{file}")


@register("densenet")
class DenseNet(Backbone):
    """DenseNet-121, -169 and -201."""

    variant: Literal[121, 169, 201] = 121
    """The number of layers."""

    def application(self) -> Application:
        path = f"{_FOLDER}/densenet/densenet{self.variant}_{_NO_TOP}"
        return Application(f"DenseNet{self.variant}", "torch", path)


@register("xception")
class Xception(Backbone):
    """Xception."""

    min_side = 71

    def application(self) -> Application:
        return Application("Xception", "symmetric", f"{_FOLDER}/xception/xception_{_NO_TOP}")


@register("convnext")
class ConvNeXt(Backbone):
    """ConvNeXt, from tiny to xlarge."""

    variant: Literal["tiny", "small", "base", "large", "xlarge"] = "tiny"
    """The size of the network."""

    def application(self) -> Application:
        name = "XLarge" if self.variant == "xlarge" else self.variant.title()
        path = f"{_FOLDER}/convnext/convnext_{self.variant}_notop.h5"
        return Application(f"ConvNeXt{name}", "none", path)
