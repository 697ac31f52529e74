"""Reads tables from databases: each query's rows become a Parquet snapshot in the cache.

`problem.py` has the config keys, and `snapshots.py` joins the parts. To add a database, write a
module with `fetch(query, spool)`, and give it a line in `DATABASES` in `queries.py`.
"""
