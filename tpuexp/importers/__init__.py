"""`tpuexp import`: converts another tool's config to an experiment.

`files.py` picks the importer. Each importer fills a `Draft`, which accounts for every setting.
"""
