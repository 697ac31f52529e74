"""The feature types that are made of tokens or steps: text, sequences, sets and time series."""
