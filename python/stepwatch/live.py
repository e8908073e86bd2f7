"""What the monitor has announced, for the training script."""

from stepwatch import marks
from stepwatch.monitor.board import BoardReader
from stepwatch.report.model import Finding

board: BoardReader | None = None  # set by stepwatch.rank


def findings() -> list[Finding]:
    """The findings that this node's monitor has announced, and not yet cleared.

    It never waits, and is cheap enough for every step, on any thread. The list is empty when
    nothing is being recorded, in a forked child and inside `torch.compile`.

    Ranks learn of a finding at different moments, so never let it decide which collectives run.
    """
    if marks.state.is_compiling() or not marks.state.recording or board is None:
        return []
    return board.read()
