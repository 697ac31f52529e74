import sys

import pytest

from commands import in_a_process

COMPARE = """
import jax, keras, numpy as np
from keras import layers
from tpuexp.training.engines.jax_convolutions import with_fast_convolutions

images = np.random.default_rng(0).normal(size=(2, 9, 8, 4)).astype("float32")
for layer in (
    layers.DepthwiseConv2D(3, padding="same"),
    layers.DepthwiseConv2D((5, 2), strides=2, padding="same"),
    layers.DepthwiseConv2D(3, strides=2),
    layers.Conv2D(4, 3, groups=4),
    layers.Conv2D(3, 1),
    layers.Conv2D(3, 1, strides=2, padding="same"),
    layers.DepthwiseConv2D(3, depth_multiplier=2),
    layers.DepthwiseConv2D(3, dilation_rate=2),
    layers.Conv2D(4, 3),
):
    layer.build(images.shape)

    def loss(weights, images):
        return jax.numpy.sin(layer.stateless_call(weights, [], images)[0]).sum()

    stock, given = jax.value_and_grad(loss, (0, 1)), ([w.value for w in layer.weights], images)
    ours = jax.jit(with_fast_convolutions(stock, jax.devices()))
    for pair in zip(jax.tree.leaves(ours(*given)), jax.tree.leaves(stock(*given)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
    print("stock" if "convolution" in ours.lower(*given).as_text() else "ours")
"""


@pytest.mark.extras
def test_depthwise_and_pointwise_convolutions_are_replaced_and_give_the_same(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    ended = in_a_process(command=[sys.executable, "-c", COMPARE]).succeeded()
    assert ended.out.split() == ["ours"] * 6 + ["stock"] * 3
