"""Submits experiments to Vertex AI and TonY, and runs them as Vertex AI trials."""
