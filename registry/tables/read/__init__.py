"""Reads files as Arrow tables. `formats.py` lists the readers."""
