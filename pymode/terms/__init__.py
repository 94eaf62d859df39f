"""The kinds of model term, one per module, and the additive model that combines them."""
