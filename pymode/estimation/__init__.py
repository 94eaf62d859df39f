"""The default estimator: a penalized likelihood, corrected by the score of the modal kernel."""
