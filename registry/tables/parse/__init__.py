"""Parses text into values: missing values, numbers and dates."""
