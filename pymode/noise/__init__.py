"""The shape of the residuals: their peak, their mode and the scores built on them."""
