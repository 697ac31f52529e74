"""Jobs for other people's machines: Vertex AI and TonY."""
