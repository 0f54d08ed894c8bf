"""Tasks in which a row has many labels: tagged tokens, segmentation masks and multi-label data."""
