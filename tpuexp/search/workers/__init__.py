"""The worker processes that train a sweep's trials."""
