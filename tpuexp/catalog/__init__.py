"""The contracts that registry entries fulfil, and how entries are registered and found."""
