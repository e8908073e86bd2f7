"""Loads the first of some checkpoints that verifies on every rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepwatch import _core, marks
from stepwatch._core import CheckpointError, DamagedCheckpoint
from stepwatch.checkpoint.peers import Peers
from stepwatch.checkpoint.remote.fetching import Fetcher
from stepwatch.checkpoint.remote.shelf import Shelf
from stepwatch.checkpoint.restore import Restore, listed
from stepwatch.checkpoint.sources import Stock, Verified
from stepwatch.checkpoint.tree import without_collections
from stepwatch.messages import say
from stepwatch.storage.credentials import scrub
from stepwatch.storage.location import Location, Url


def find_candidates(root: Location, step: int | None, fetcher: Fetcher) -> list[str]:
    """The names of the checkpoints in `root`, the latest save first."""
    found = (
        fetcher.patiently(Shelf(root).checkpoints)
        if isinstance(root, Url)
        else _core.list_checkpoints(root)
    )
    names = [name for saved_step, name in found if step in (None, saved_step)]
    if step is not None and not names:
        steps = listed([str(saved_step) for saved_step, _ in found]) or "none"
        raise CheckpointError(f"{root} has no checkpoint of step {step}; it has {steps}")
    if not names:
        for folder in _under_other_names(root, fetcher):
            raise CheckpointError(
                f"{folder} is a checkpoint, but not under a name that Checkpointer gives. "
                "Resume from it with load(state, path=...), or move it away to start afresh."
            )
    return names


def _under_other_names(root: Location, fetcher: Fetcher) -> Sequence[Location]:
    if isinstance(root, Url):
        return fetcher.patiently(Shelf(root).under_other_names)
    return [file.parent for file in (*root.glob(".metadata"), *root.glob("[!.]*/.metadata"))]


def check_is_checkpoint(folder: Location, fetcher: Fetcher) -> None:
    exists = (folder / ".metadata").exists
    if not (fetcher.patiently(exists) if isinstance(folder, Url) else exists()):
        raise CheckpointError(
            f"{folder} is not a checkpoint: it has no .metadata. Give the folder of one checkpoint."
        )


class Load:
    def __init__(
        self, state: Mapping[Any, Any], skip: list[str], peers: Peers, patience: float
    ) -> None:
        self._state = state
        self._skip = skip
        self._peers = peers
        self._patience = patience
        self._restore: Restore
        self.damaged: list[str] = []
        self.folder: Location  # the one that was loaded

    @without_collections()
    def first_of(self, folders: list[Location], accept_stock: bool) -> int:
        """Returns its step, or -1 if it does not say."""
        damage = []
        for folder in folders:
            try:
                self._together(folder, lambda: self._plan(folder, accept_stock))  # noqa: B023
                self._together(folder, self._restore.read)
            except DamagedCheckpoint as error:
                damage.append(str(error))
                self.damaged.append(folder.name)
                if folder != folders[-1]:
                    self._announce(f"{error}. FALLING BACK to an older checkpoint.")
                continue
            self._restore.apply()
            self.folder = folder
            source = self._restore.source
            if isinstance(source, Stock):
                self._announce(f"loaded {folder} UNVERIFIED: stock DCP keeps no checksums")
            else:
                self._announce(f"loaded and verified {folder}")
                if marks.state.recording:
                    _core.checkpoint_committed(source.step, str(folder))
            return source.step
        raise DamagedCheckpoint(
            f"{'; '.join(damage)}. Restore a copy, or move the damaged away to start afresh."
        )

    def _announce(self, message: str) -> None:
        if self._peers.rank == 0:
            say(message)

    def _plan(self, folder: Location, accept_stock: bool) -> list[str]:
        peers = self._peers
        if isinstance(folder, Url):
            reader = Fetcher(peers, self._patience).reader(folder, accept_stock)
        else:
            is_stock = accept_stock and _core.is_stock_checkpoint(folder)
            reader = None if is_stock else _core.Reader(folder)
        source = (
            Stock(folder, peers)
            if reader is None
            else Verified(folder, reader, peers, self._patience)
        )
        self._restore = Restore(self._state, source, peers.size, self._skip)
        return self._restore.surplus_keys()

    def _together(self, folder: Location, action: Callable[[], list[str] | None]) -> None:
        """Runs `action` on each rank, and raises the same error on all if any of them fails."""
        cause = None
        try:
            outcome: dict[str, Any] = {"surplus": action() or []}
        except Exception as error:
            cause = error
            text = str(error) if isinstance(error, CheckpointError) else repr(error)
            if isinstance(folder, Url):  # DCP's own reader passes a driver's words on
                text, cause = scrub(text), None
            outcome = {"error": text, "damaged": isinstance(error, DamagedCheckpoint)}
        verdict = self._peers.agree(outcome, _judge, self._patience)
        if verdict is None:
            return
        if verdict["damaged"]:
            raise DamagedCheckpoint(f"{folder} is damaged: {verdict['error']}")
        where = f" on rank {verdict['rank']}" if self._peers.size > 1 and "rank" in verdict else ""
        if isinstance(cause, CheckpointError):
            cause = cause.__cause__  # type: ignore[assignment]
        raise CheckpointError(f"cannot load {folder}{where}: {verdict['error']}") from cause


def _judge(outcomes: list[dict[str, Any]]) -> dict[str, Any] | None:
    failures = [{**each, "rank": rank} for rank, each in enumerate(outcomes) if "error" in each]
    if failures:
        return max(failures, key=lambda failure: bool(failure["damaged"]))
    surplus = set.intersection(*(set(outcome["surplus"]) for outcome in outcomes))
    if not surplus:
        return None
    text = f"no rank's state has its {listed(sorted(surplus))}. To drop those, list them in skip="
    return {"error": text, "damaged": False}
