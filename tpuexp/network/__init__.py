"""Builds a model's Keras network. Nothing here imports TensorFlow."""
