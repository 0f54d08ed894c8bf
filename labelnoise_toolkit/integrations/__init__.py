"""Adapters for training frameworks. Each needs the extra of the same name."""
