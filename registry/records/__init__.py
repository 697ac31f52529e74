"""Reads TFRecord files of `tf.train.Example`, for the tfrecord and tfds problems."""
