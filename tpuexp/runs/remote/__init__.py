"""Keeps run and sweep folders at a URL such as `gs://bucket/run`."""
