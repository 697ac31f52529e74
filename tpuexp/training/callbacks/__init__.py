"""What happens around the training loop: stopping, checkpoints, pruning and profiling."""
