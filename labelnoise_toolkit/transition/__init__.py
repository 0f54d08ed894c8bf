"""Transition matrices: ``T[i, j]`` is P(given label j | true class i), so rows sum to 1."""
