"""The feature types of one table cell: numbers, vectors, categories and dates."""
