"""Multimodal regression: local modes at a grid of anchor points, linked into branches."""
