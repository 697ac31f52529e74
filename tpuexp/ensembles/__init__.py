"""Chooses a weighted ensemble among trained runs, and saves it as one run."""
