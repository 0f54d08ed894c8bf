"""Accuracy, safety and speed measurements. Run them from the repository's root, as ``python -m benchmarks.speed``."""
