"""Sources to prepared shards to batches. Only `batches` imports TensorFlow."""
