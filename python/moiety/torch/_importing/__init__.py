"""Reading the checkpoints of other libraries."""
