"""Kernels on residuals and on predictors, and low-rank bases."""
