"""What the monitor does on the user's word: commands for findings, eviction and stopping."""

from stepwatch import _core
from stepwatch.monitor.board import Board
from stepwatch.monitor.channel import Message
from stepwatch.options import Options
from stepwatch.report.model import Finding


class Actions:
    """No method may wait, but `close`."""

    def __init__(self, options: Options, node: _core.Node, board: Board) -> None:
        self._options = options

    def tick(self) -> None:
        """Called on every node, about ten times a second."""

    def on_findings(self, findings: list[Finding]) -> None:
        """Called with whatever is printed, so on the judging node, and again for the verdict."""

    def handle(self, message: Message) -> Message:
        """Answers the request `act`, from a launcher or a rank."""
        return {}

    def outcome(self) -> Message:
        """Goes to the launcher, with the reply to `finish`."""
        return {}

    def close(self) -> None:
        """Called last."""
