"""The run and sweep folders: their only reader and writer."""
