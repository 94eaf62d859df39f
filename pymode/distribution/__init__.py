"""The conditional distribution of the response: arrays only, with no data frames or fitting."""
