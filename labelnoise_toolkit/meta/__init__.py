"""The criteria that learn soft labels: `SoftLabelBank` and `MetaLabelNet`."""
