"""The kernel fit: the search for a branch, and the choice of bandwidth, scale and smoothness.

It supplies the starting values of the default estimator, and is the whole fit if ``debias=False``.
docs/kernel-fit.md describes the method. Its terms are used throughout this package:

branch
    A local minimum of the modal objective, which follows one mode of the response.
peak scale
    The half-width of the highest peak of the residuals' density.
relative scale
    The noise scale at a row, divided by its geometric mean over the rows.
"""
