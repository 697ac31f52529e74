"""The built-in entries, written as a plugin would be; installed as `tpuexp.registry`.

Every command imports this, so heavy libraries are imported where they are used.
"""

from .features import category, image
from .models import auto, cnn, dense, keras_backbones
from .problems import digits, flowers, images
from .trainers import local, tpu

__all__ = [
    "auto",
    "category",
    "cnn",
    "dense",
    "digits",
    "flowers",
    "image",
    "images",
    "keras_backbones",
    "local",
    "tpu",
]
