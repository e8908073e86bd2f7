"""How `stepwatch run` ends. docs/stopping.md explains them."""

FINISHED = 0
FAILED = 1
CANNOT_RUN = 2
HUNG = 70
PREEMPTED = 75
EVICTED = 76
STOPPED = 77
