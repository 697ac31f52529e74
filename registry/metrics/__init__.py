"""The built-in metrics. They agree with scikit-learn's, with and without `sample_weight`."""
