"""Time and memory, beside the textbook MSLG loop and cleanlab. Run ``python -m benchmarks.speed --help``."""
