"""Dependence between rows: clusters, time series and spectral gaps."""
