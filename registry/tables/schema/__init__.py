"""Profiles a table, and infers the type and the role of each column."""
