"""The fitted model: its estimate, covariance, tests, resampling and derived effects."""
