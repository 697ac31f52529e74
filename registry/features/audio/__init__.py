"""The audio feature type."""
