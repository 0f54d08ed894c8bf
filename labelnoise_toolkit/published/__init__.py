"""MSLG and MetaLabelNet as the thesis states them, behind ``as_published``."""
