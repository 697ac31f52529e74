"""`tpuexp serve`: serves a run or an export over HTTP."""
