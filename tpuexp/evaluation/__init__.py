"""Metrics and error analysis over one split."""
