"""The public result classes: coefficients, predictions, effects, summaries and diagnostics."""
