"""The engines, which run the train step on TensorFlow's or JAX's devices."""
