"""Optuna with a new model and `fit` in each trial: the network of `model=cnn`, on the digits.

python optuna_digits.py VALIDATION_ROWS TRIALS EPOCHS
"""

import json
import math
import sys
from pathlib import Path

import keras
import numpy as np
import optuna
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

BATCH = 64

trials, epochs = map(int, sys.argv[2:])
digits = load_digits()
pixels = (digits.images[..., None] * 255 / 16).round().astype("float32")
labels = keras.utils.to_categorical(digits.target).astype("float32")
is_held = np.isin(np.arange(len(labels)), json.loads(Path(sys.argv[1]).read_text()))
train = tf.data.Dataset.from_tensor_slices((pixels[~is_held], labels[~is_held]))
train = train.cache().shuffle(len(labels)).batch(BATCH).prefetch(tf.data.AUTOTUNE)
validation = tf.data.Dataset.from_tensor_slices((pixels[is_held], labels[is_held]))
validation = validation.batch(BATCH).cache().prefetch(tf.data.AUTOTUNE)
steps = epochs * math.ceil((~is_held).sum() / BATCH)


def objective(trial: optuna.Trial) -> float:
    keras.backend.clear_session(free_memory=False)
    image = keras.Input((8, 8, 1))
    hidden = layers.Rescaling(1 / 127.5, offset=-1)(image)
    for filters in (16, 32):
        hidden = layers.MaxPooling2D()(hidden) if filters > 16 else hidden
        hidden = layers.Conv2D(filters, 3, padding="same", use_bias=False)(hidden)
        hidden = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(hidden))
    hidden = layers.Dropout(trial.suggest_float("dropout", 0, 0.5))(layers.Flatten()(hidden))
    model = keras.Model(image, layers.Dense(10, "softmax")(hidden))
    rate = trial.suggest_float("learning_rate", 3e-4, 1e-1, log=True)
    decay = trial.suggest_float("weight_decay", 1e-5, 1e-1, log=True)
    smoothing = trial.suggest_float("label_smoothing", 0, 0.2)
    model.compile(
        keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(rate, steps), decay),
        keras.losses.CategoricalCrossentropy(label_smoothing=smoothing),
        metrics=["accuracy"],
    )
    history = model.fit(train, validation_data=validation, epochs=epochs, verbose=0).history
    return float(max(history["val_accuracy"]))


keras.utils.set_random_seed(0)
optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, trials)
print(json.dumps({"accuracy": study.best_value}))
