"""The batched IRLS solver, with its losses, links, penalties and starting values.

It operates on arrays and design matrices only, and knows nothing of formulas or terms.
"""
