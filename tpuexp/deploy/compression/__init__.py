"""`compress`: a trained run made into a smaller one."""
