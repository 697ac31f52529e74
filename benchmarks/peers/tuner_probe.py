"""KerasTuner tunes a head on a frozen backbone, over the space of `search=linear_probe`.

python tuner_probe.py PHOTOS WEIGHTS TRIALS EPOCHS
"""

import json
import sys
import time
from typing import Any

import keras
import keras_tuner
import photos
import tensorflow as tf

source, weights, trials, epochs = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
train, validation, classes = photos.splits(source)
train = train.cache().shuffle(4096).batch(photos.BATCH).prefetch(tf.data.AUTOTUNE)
validation = validation.cache().batch(photos.BATCH).prefetch(tf.data.AUTOTUNE)
steps = epochs * sum(1 for _ in train)
trial_seconds: list[float] = []


def build(hp: Any) -> Any:
    backbone = keras.saving.load_model(weights)
    backbone.trainable = False
    image = keras.Input((photos.SIZE, photos.SIZE, 3))
    hidden = keras.layers.GlobalAveragePooling2D()(backbone(image, training=False))
    hidden = keras.layers.Dropout(hp.Float("dropout", 0, 0.6))(hidden)
    model = keras.Model(image, keras.layers.Dense(classes, "softmax")(hidden))
    rate = hp.Float("learning_rate", 5e-4, 5e-2, sampling="log")
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    model.compile(
        keras.optimizers.AdamW(schedule, hp.Float("weight_decay", 1e-4, 1, sampling="log")),
        keras.losses.CategoricalCrossentropy(label_smoothing=hp.Float("smoothing", 0, 0.2)),
        metrics=["accuracy", keras.metrics.F1Score("macro", name="macro_f1")],
    )
    return model


class TimedSearch(keras_tuner.RandomSearch):  # type: ignore[misc]
    def run_trial(self, *arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        histories = super().run_trial(*arguments, **options)
        trial_seconds.append(time.perf_counter() - began)
        return histories


keras.utils.set_random_seed(0)
tuner = TimedSearch(build, "val_accuracy", max_trials=trials, seed=0)
tuner.search(train, validation_data=validation, epochs=epochs, verbose=0)
best = tuner.oracle.get_best_trials()[0]
print(json.dumps({"accuracy": best.score, "trial_seconds": trial_seconds}))
