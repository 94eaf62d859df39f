"""Standardized samples of a dataset, and the solver problems that a model defines on them."""
