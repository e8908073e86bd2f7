"""Records the creation of each process group as its operation 0, so that a rank that never joins
is found as any other absent rank is.

The hooks sit on functions that torch looks up at each call, so they work whichever way, and
however early, the script imported init_process_group.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlparse

import torch
from torch.distributed import distributed_c10d as c10d

from stepwatch import _core, launch, marks
from stepwatch.hooks import exceptions, wrap
from stepwatch.launch import Meeting, Place

Attach = Callable[[Place, Meeting | None], Place | None]


class _Join:
    """One rank's part in creating one group."""

    def __init__(self, group: _core.Group) -> None:
        self.group = group
        self._operation = _core.begin_join(group)

    @contextlib.contextmanager
    def watching_for_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = str(error).lower()
            timed_out = "timeout" in text or "timed out" in text
            if timed_out or "connect" in text:
                _core.fail_join(self._operation, timed_out)
            else:  # bad arguments or a port in use: this rank's own error
                _core.reject_join(self._operation)
            raise

    def finish(self) -> None:
        _core.finish_join(self._operation)


def _meeting_in(url: str) -> Meeting | None:
    with contextlib.suppress(ValueError):  # torch reports a bad URL
        if (parts := urlparse(url)).scheme == "tcp" and parts.hostname and parts.port:
            return Meeting(parts.hostname, parts.port)
    return None


def _meeting_of(store: Any) -> Meeting | None:
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    return (
        Meeting(store.host, store.port) if isinstance(store, torch.distributed.TCPStore) else None
    )


class _Groups:
    def __init__(self, attach: Attach) -> None:
        self._attach = attach
        # False after init_process_group with another rank or size than the launcher's.
        self._ranks_are_global = True
        self._after_rendezvous: _Join | None = None
        # Not counting one rank's failed tries or private groups, so that all ranks agree on it.
        self.default_groups_made = 0

    def _join_default(self, place: Place, meeting: Meeting | None) -> _Join | None:
        recorded = self._attach(place, meeting)
        if recorded is None:
            return None
        self._ranks_are_global = recorded == place
        return _Join(self.declare("", "", range(place.world_size), is_default=True))

    def declare(
        self, name: str, description: str | None, ranks: Sequence[int], is_default: bool = False
    ) -> _core.Group:
        if is_default:
            _core.begin_generation(self.default_groups_made + 1)
        members = list(ranks) if self._ranks_are_global else []
        return _core.declare_group(name, description or "", members, len(ranks), is_default)

    def rendezvous(
        self,
        original: Callable[..., Any],
        url: str,
        rank: int = -1,
        world_size: int = -1,
        **more: Any,
    ) -> Iterator[Any]:
        place = Place(rank, world_size) if min(rank, world_size) >= 0 else None
        if place is None and url.startswith("env:"):
            place = launch.place_from_environment()
        join = self._join_default(place, _meeting_in(url)) if place else None
        with join.watching_for_errors() if join else contextlib.nullcontext():
            results = original(url, rank, world_size, **more)
            first = next(results)
        self._after_rendezvous = join
        yield first
        yield from results

    def create(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        name, rank, size = given["group_name"], given["group_rank"], given["group_size"]
        join, self._after_rendezvous = self._after_rendezvous, None
        is_default = not torch.distributed.is_initialized()
        if is_default:
            # MPI tells the rank and size only afterwards.
            place = Place(rank, size) if size > 0 else launch.place_from_environment()
            if join is None and place is not None:
                join = self._join_default(place, _meeting_of(given["store"]))
        elif marks.state.recording and rank is not None:
            ranks = given["global_ranks_in_group"] or range(size)
            join = _Join(self.declare(name, given.get("group_desc"), ranks))
        if join is None:
            return original(*args, **kwargs)
        _core.name_group(join.group, name)
        with join.watching_for_errors():
            result = original(*args, **kwargs)
        join.finish()
        self.default_groups_made += is_default and self._ranks_are_global
        return result


_groups: _Groups


def install(attach: Attach) -> None:
    """`attach` starts the recording if it has not begun, and returns the recorded place."""
    global _groups
    _groups = _Groups(attach)
    wrap(c10d, "rendezvous")(_groups.rendezvous)
    wrap(c10d, "_new_process_group_helper")(_groups.create)
    torch.distributed.destroy_process_group = wrap(c10d, "destroy_process_group")(_destroy)


def declare_existing_groups() -> None:
    """For a recording that starts after init_process_group."""
    if marks.state.recording:
        for group, ranks in c10d._world.pg_group_ranks.items():
            is_default = group is c10d._get_default_group()
            _groups.declare(group.group_name, group.group_desc, list(ranks), is_default)
        _groups.default_groups_made = 1


def _destroy(original: Callable[..., None], group: Any = None) -> None:
    # Before the call, which on NCCL waits for the peers.
    if marks.state.recording and (group is None or group is c10d.GroupMember.WORLD):
        exceptions.record_in_flight()
        _core.leave()
    original(group)
