"""The built-in feature types, and the helpers that several of them share."""
