"""MSLG, MetaLabelNet and T-Revision as their authors state them, behind ``as_published``."""
