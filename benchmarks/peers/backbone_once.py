"""The floor: import TensorFlow, and pass each photo through the backbone once.

python backbone_once.py PHOTOS WEIGHTS
"""

import json
import sys

import keras
import photos
import tensorflow as tf

train, validation, _ = photos.splits(sys.argv[1])
backbone = keras.saving.load_model(sys.argv[2])
pooled = tf.function(lambda x: tf.reduce_mean(backbone(tf.cast(x, tf.float32)), (1, 2)))
batches = train.concatenate(validation).batch(32).prefetch(tf.data.AUTOTUNE)
print(json.dumps({"images": sum(len(pooled(images).numpy()) for images, _ in batches)}))
