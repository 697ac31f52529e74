"""Trains several trials together, in one compiled step over their stacked states."""
