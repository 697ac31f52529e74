"""Networks, the engine that steps them, and the loop around it."""
