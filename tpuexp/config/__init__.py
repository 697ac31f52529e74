"""Composes overrides and YAML files into a validated experiment. It reads no data."""
