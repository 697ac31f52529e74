"""Spreads a sweep, and the preparing of data, over a Ray or Slurm cluster."""
