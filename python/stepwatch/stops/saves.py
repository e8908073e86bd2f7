"""What a stop needs to know of this process's saves."""

import sys
from typing import TYPE_CHECKING

from stepwatch.messages import say

if TYPE_CHECKING:
    from stepwatch.checkpoint.saving import Saved


def _unsettled() -> list["Saved"]:
    # A script that saves in its own way never imports it.
    return list(getattr(sys.modules.get("stepwatch.checkpoint.saving"), "_unsettled", ()))


def wait_for_all() -> None:
    if _unsettled():
        from stepwatch.checkpoint.saving import finish_saves

        finish_saves()


class Fit:
    """Warns, once, if a save takes longer than a stop would leave it."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._latest: Saved | None = None
        self._has_warned = False

    def check(self, seconds_before_saving: float) -> None:
        saved = self._latest
        if saved is not None and saved.done() and saved.error is None and not self._has_warned:
            saving = saved.lost_seconds + saved.durable_seconds
            if saving + seconds_before_saving > self._grace:
                self._has_warned = True
                say(
                    f"a last save would not fit in --grace, which is {self._grace:g} s: that of "
                    f"step {saved.step} took {saving:.1f} s, and reaching an agreed step takes "
                    f"about {seconds_before_saving:.1f} s. Raise --grace, and have the scheduler "
                    "warn that much earlier."
                )
        # Where saves outrun their uploads, the newest is never done.
        if saved is None or saved.done():
            self._latest = next(reversed(_unsettled()), saved)
