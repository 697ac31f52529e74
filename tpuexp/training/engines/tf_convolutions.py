"""Keeps TensorFlow's convolutions fast for a single example on a CPU.

For a batch of one, TensorFlow gives oneDNN a kernel that is a variable in its plain layout. On an
AVX2 processor only oneDNN's reference code reads that, and it is a few hundred times slower. A
kernel that is a constant, or a batch of two, takes the usual path.
"""

import keras
import tensorflow as tf

from tpuexp.typing import Batch


def convolution_kernels(model: keras.Model) -> list[keras.Variable]:
    layers = [layer for layer in model._flatten_layers() if "Conv" in type(layer).__name__]
    return list({id(w): w for layer in layers for w in layer.weights if w.ndim > 2}.values())


def constant_kernels(model: keras.Model) -> keras.StatelessScope:
    """Return a scope in which the model is traced with its present kernels as constants."""
    kernels = convolution_kernels(model)
    with tf.init_scope():
        values = [kernel.numpy() for kernel in kernels]
    return keras.StatelessScope(list(zip(kernels, values, strict=True)))


def doubled(batch: Batch) -> Batch:
    """Return each example twice at half its weight, for training, where kernels must vary."""
    twice: Batch = keras.tree.map_structure(lambda values: tf.concat([values, values], 0), batch)
    twice["weights"] = {name: weights / 2 for name, weights in twice["weights"].items()}
    return twice
