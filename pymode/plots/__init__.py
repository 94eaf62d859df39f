"""Matplotlib drawing code. These modules take arrays and labels, and never read a fitted model."""
