"""The tools for cleaning a dataset, beside cleanlab. Run ``python -m benchmarks.cleaning --help``."""
