"""The monitor: one process for each node and attempt, outside the ranks."""
