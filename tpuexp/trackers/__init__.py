"""Sends what a run or sweep folder holds to MLflow or Weights & Biases."""
