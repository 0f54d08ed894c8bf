"""Criteria that need no model: corrections by a transition matrix, and small robust losses."""
