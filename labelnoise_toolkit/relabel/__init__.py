"""Relabelling, the default method: train on the posterior of the true class, as far as that is measured to help."""
