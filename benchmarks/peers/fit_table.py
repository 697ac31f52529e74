"""`Model.fit` from arrays in memory, on a network of the same layers with fresh weights.

python fit_table.py MODEL ARRAYS EPOCHS BATCH
"""

import json
import math
import sys

import keras
import numpy as np

epochs, batch = map(int, sys.argv[3:])
keras.utils.set_random_seed(0)
model = keras.models.clone_model(keras.saving.load_model(sys.argv[1], compile=False))
arrays = np.load(sys.argv[2])
train, validation = (
    ({name: arrays[f"{split}/{name}"] for name in model.input}, arrays[f"{split}/target"])
    for split in ("train", "validation")
)
schedule = keras.optimizers.schedules.CosineDecay(0.002, epochs * math.ceil(len(train[1]) / batch))
auc = keras.metrics.AUC(multi_label=True, name="auc")
model.compile(keras.optimizers.AdamW(schedule, 0.5), "categorical_crossentropy", metrics=[auc])
fitted = model.fit(*train, batch, epochs, verbose=0, validation_data=validation)
print(json.dumps({"auc": max(fitted.history["val_auc"])}))
