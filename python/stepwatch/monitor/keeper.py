"""Where the record's files are written, and what makes them outlive the node."""

from stepwatch.launch import Launch
from stepwatch.options import Options


class Keeper:
    """No method waits for longer than it is given."""

    def __init__(self, options: Options, launch: Launch) -> None:
        assert options.dir is not None
        self.folder = options.dir

    def is_behind(self) -> bool:
        """Whether some of what is in `folder` is still on its way to --dir."""
        return False

    def catch_up(self, seconds: float) -> bool:
        """Returns whether all that is in `folder` has reached --dir."""
        return True

    def close(self, seconds: float) -> bool:
        """As `catch_up`, for the last time."""
        return True

    def error(self) -> str:
        """Why --dir cannot be reached just now; empty if it can."""
        return ""
