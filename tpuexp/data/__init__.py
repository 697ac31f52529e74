"""Takes data from a problem's source to cached shards, and from there to batches.

Only `batches`, `augmenting` and `record_index` import TensorFlow.
"""
