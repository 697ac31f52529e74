"""`serve`: a run or an export behind HTTP."""
