"""Runs `trainer=tpu` with no TPU: a stand-in for the chip, under TensorFlow's own TPUStrategy."""
