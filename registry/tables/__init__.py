"""Reads tables in the forms in which people save them, for the problems that take one.

`read` turns files into Arrow blocks, `parse` turns their text into values, and `schema` infers the
type and role of each column. `examples`, `splitting` and `series` make examples from the result.
"""
