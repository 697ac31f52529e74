"""The ImageNet backbones of `keras.applications`."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tpuexp import register

from ..lazy import keras
from .backbone import Application, Backbone, Scaling

_FOLDER = "tensorflow/keras-applications"
_NO_TOP = "weights_tf_dim_ordering_tf_kernels_notop.h5"
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


@register("efficientnet")
class EfficientNet(Backbone):
    """EfficientNet B0 to B7, and EfficientNetV2."""

    variant: Literal[
        "b0", "b1", "b2", "b3", "b4", "b5", "b6", "b7",
        "v2b0", "v2b1", "v2b2", "v2b3", "v2s", "v2m", "v2l",
    ] = "b0"  # fmt: skip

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

    def application(self) -> Application:
        variant = str(self.variant)
        scaling: Scaling = "symmetric" if variant.endswith("v2") else "caffe"
        path = f"{_FOLDER}/resnet/resnet{variant}_{_NO_TOP}"
        return Application(f"ResNet{variant.upper()}", scaling, path)


@register("mobilenet")
class MobileNet(Backbone):
    """MobileNet V1, V2 and V3: the fastest on a CPU or a phone."""

    variant: Literal["v1", "v2", "v3small", "v3large"] = "v2"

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

    def application(self) -> Application:
        name = "XLarge" if self.variant == "xlarge" else self.variant.title()
        path = f"{_FOLDER}/convnext/convnext_{self.variant}_notop.h5"
        return Application(f"ConvNeXt{name}", "none", path)
