"""Synthetic label noise. Only training a model for `FeatureDependentNoiser` imports torch."""
