"""`tpuexp export`: converts a run's model for TensorFlow Serving, LiteRT or ONNX Runtime.

A format is a module with a `write` function and a `LoadedModel` class, named in `exporting.TITLES`.
"""
