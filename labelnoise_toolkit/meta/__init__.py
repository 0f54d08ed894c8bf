"""`SoftLabelBank` and `MetaLabelNet`, and what their two methods share."""
