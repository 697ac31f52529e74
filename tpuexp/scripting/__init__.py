"""tpuexp from Python and notebooks."""
