"""Runs in the processes of test jobs, where collections take a fifth of importing torch."""

import gc

gc.set_threshold(50_000)
