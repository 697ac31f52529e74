"""`export`: a run's model for TensorFlow Serving, LiteRT or ONNX Runtime."""
