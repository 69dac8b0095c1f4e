"""Reads the checkpoints of other libraries."""
