"""Turns the config of another tool into an experiment."""
