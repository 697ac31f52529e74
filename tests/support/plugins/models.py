"""Models that count, crash or hang when told to."""

import ctypes
import os
import signal
import time
from pathlib import Path
from typing import Literal

import tpuexp


def note(name, text="x"):
    with Path(name).open("a") as file:
        file.write(f"{text}\n")


@tpuexp.register("faulty")
class Faulty(tpuexp.Model):
    """Goes wrong as it is built."""

    fault: Literal[
        "none", "raise", "kill", "segfault", "segfault_once", "hang", "memory", "invalid"
    ] = "none"
    variant: int = 0

    def __post_init__(self):
        if self.fault == "invalid":
            raise tpuexp.ConfigError("These values do not go together.")

    def build(self, graph):
        import tensorflow as tf

        note("builds.txt", f"{self.fault} {os.getpid()}")
        if self.fault == "raise":
            raise RuntimeError("the plugin broke")
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        is_first = Path("builds.txt").read_text().count(self.fault) == 1
        if self.fault == "segfault" or (self.fault == "segfault_once" and is_first):
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(3600)
        if self.fault == "memory":
            tf.zeros([2**45])
        return graph.encoded()


@tpuexp.register("counting")
class Counting(tpuexp.Model):
    """Notes each image that its backbone sees, and each trace of the train step."""

    def default_hparams(self, features):
        return "linear_probe"

    def build(self, graph):
        import keras
        import tensorflow as tf

        @keras.saving.register_keras_serializable()
        class Counter(keras.layers.Identity):
            def call(self, images, training=False):
                if self.name == "seen":
                    tf.print(tf.shape(images)[0], output_stream="file://seen.txt")
                elif training:
                    note("traces.txt")
                return images

        pixels = keras.Input((None, None, 3))
        hidden = keras.layers.Rescaling(1 / 64, -2)(Counter(name="seen")(pixels))
        network = keras.Model(pixels, keras.layers.Conv2D(8, 3)(hidden))
        pooled = graph.backbone(network, graph.inputs["image"], pretrained=True)
        return Counter(name="traced")(pooled)
