"""Sweeps: the space, the Optuna study, and the workers that train its trials."""
