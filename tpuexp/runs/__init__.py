"""Reads and writes run and sweep folders. No other package knows their layout."""
