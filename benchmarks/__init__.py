"""Accuracy and cost measurements. Run ``python -m benchmarks --help`` from the repository's root."""
