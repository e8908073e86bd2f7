"""Tells all ranks to stop at one step."""


def is_agreed(step: int) -> bool:
    """Whether the job is to save and stop after this step. `Checkpointer.due` asks at each."""
    return False
