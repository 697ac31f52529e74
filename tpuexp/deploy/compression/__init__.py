"""`tpuexp compress`: makes a trained run into a smaller one."""
