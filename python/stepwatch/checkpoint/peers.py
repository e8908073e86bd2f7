"""How the ranks of a checkpoint agree on things: through their store, with no collective."""

import atexit
import functools
import itertools
import json
import math
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from stepwatch import launch
from stepwatch._core import CheckpointError
from stepwatch.messages import say

SAY_AFTER_SECONDS = 30
_LONGEST_POLL_SECONDS = 0.5


def _poll_delay(began: float) -> float:
    return min(_LONGEST_POLL_SECONDS, 2e-4 + (time.monotonic() - began) / 16)


class Peers:
    """All members make the same calls in the same order. Only rank 0 decides."""

    def __init__(self, rank: int, global_ranks: list[int], group: Any) -> None:
        self.rank = rank
        self.global_ranks = global_ranks
        self.size = len(self.global_ranks)
        self._token = secrets.randbits(62)
        self._welcome = f"welcome/{self._token}"
        self._is_welcome = self.rank == 0
        self._rounds = itertools.count()
        if self.size == 1:
            return
        self._store = dist.PrefixStore("stepwatch-checkpoints", group.get_group_store())
        if self.rank == 0:
            stop = threading.Event()
            host = threading.Thread(
                target=self._welcome_all, args=[stop, weakref.ref(group)], daemon=True
            )
            host.start()
            atexit.register(host.join, 5)
            atexit.register(stop.set)
        else:
            self._store.set(f"hello/{self.rank}", str(self._token))

    def _welcome_all(self, stop: threading.Event, group: Callable[[], Any]) -> None:
        """torchrun's store keeps its keys over restarts, so any fixed key may be stale. Each rank
        therefore gets rank 0's token under a random key of its own, and confirms it.
        """
        began = time.monotonic()
        waiting = set(range(1, self.size))
        try:
            while waiting and not stop.wait(_poll_delay(began)):
                for rank in sorted(waiting):
                    if group() not in dist.distributed_c10d._world.pg_map:
                        return  # a later group of the same name has the same keys
                    if self._store.check([f"{self._token}/came/{rank}"]):
                        waiting.remove(rank)
                    elif self._store.check([f"hello/{rank}"]):
                        nonce = self._store.get(f"hello/{rank}").decode()
                        self._store.set(f"welcome/{nonce}", str(self._token))
        except RuntimeError:
            return  # the store is gone, which the next call reports

    def token(self, patience: float) -> int:
        """Equal on all ranks, and new with each start of the job."""
        if not self._is_welcome:
            self._await(self._welcome, 0, patience, None)
            self._token = int(self._store.get(self._welcome))
            self._store.set(f"{self._token}/came/{self.rank}", "")
            self._is_welcome = True
        return self._token

    def fresh_store(self, name: str) -> Any:
        """A part of the store with no old keys, or None as yet. For any thread; it never waits."""
        if not self._is_welcome and not self._store.check([self._welcome]):
            return None
        return dist.PrefixStore(f"{self.token(math.inf)}/{name}", self._store)

    def new_token(self, patience: float) -> int:
        return self.token(patience) + next(self._rounds)

    def publish(self, name: str, value: object) -> None:
        """Rank 0's side of `receive`. It waits for nobody."""
        if self.size > 1:
            self._store.set(f"{self._token}/{name}", json.dumps(value))

    def receive(self, name: str, patience: float) -> Any:
        key = f"{self.token(patience)}/{name}"
        self._await(key, 0, patience, f"{self._token}/pulse")
        value = json.loads(self._store.get(key))
        if self._store.add(f"{key}/read", 1) == self.size - 1:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/read")
        return value

    def broadcast(self, decide: Callable[[], Any], patience: float) -> Any:
        """What `decide` returns or raises on rank 0."""
        name = str(next(self._rounds))
        if self.rank == 0:
            try:
                answer = {"value": decide()}
            except (OSError, RuntimeError) as error:
                answer = {"error": str(error)}
            self.publish(name, answer)
        else:
            answer = self.receive(name, patience)
        if "error" in answer:
            raise CheckpointError(answer["error"])
        return answer["value"]

    def agree(self, own: Any, decide: Callable[[list[Any]], Any], patience: float) -> Any:
        """What `decide` makes of all the ranks' values."""
        if self.size == 1:
            return decide([own])
        prefix = f"{self.token(patience)}/{next(self._rounds)}"
        if self.rank != 0:
            self._store.set(f"{prefix}/{self.rank}", json.dumps(own))

        def gather() -> Any:
            values = [own]
            for rank in range(1, self.size):
                self._await(f"{prefix}/{rank}", rank, patience, f"{self._token}/pulse")
                values.append(json.loads(self._store.get(f"{prefix}/{rank}")))
                self._store.delete_key(f"{prefix}/{rank}")
            return decide(values)

        decision = self.broadcast(gather, patience)
        # The store may live in rank 0, which must not exit before the others have read this.
        if self.rank == 0:
            self._await(f"{prefix}/done", self.size - 1, patience, None)
            self._store.delete_key(f"{prefix}/done")
            self._store.delete_key(f"{prefix}/count")
        elif self._store.add(f"{prefix}/count", 1) == self.size - 1:
            self._store.set(f"{prefix}/done", "")
        return decision

    def pulse(self) -> None:
        """Tells the ranks that wait for this one that it is still at work."""
        if self.size > 1:
            self._store.add(f"{self._token}/pulse", 1)

    def _await(self, key: str, sender: int, patience: float, pulse_key: str | None) -> None:
        # Not store.wait(), which holds the client's lock and ignores Ctrl-C.
        began = quiet_since = time.monotonic()
        pulses = 0
        said = False
        while not self._store.check([key]):
            time.sleep(_poll_delay(began))
            if pulse_key is not None and (count := self._store.add(pulse_key, 0)) != pulses:
                pulses, quiet_since = count, time.monotonic()
            quiet = time.monotonic() - quiet_since
            if quiet > patience or (quiet > SAY_AFTER_SECONDS and not said):
                said = True
                message = (
                    f"rank {self.global_ranks[self.rank]} has waited {quiet:.0f} s for rank "
                    f"{self.global_ranks[sender]}. Every rank must make the same checkpoint calls; "
                    "for one rank alone, pass no_dist=True."
                )
                if quiet > patience:
                    raise CheckpointError(message)
                say(message)


_by_group: "weakref.WeakKeyDictionary[Any, Peers]" = weakref.WeakKeyDictionary()


@functools.cache
def _alone(rank: int) -> Peers:
    return Peers(0, [rank], None)


def peers_of(process_group: Any, no_dist: bool) -> Peers:
    if no_dist or not dist.is_initialized():
        return _alone(dist.get_rank() if dist.is_initialized() else 0)
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not in process_group; only its members may checkpoint")
    if group not in _by_group:
        _by_group[group] = Peers(group.rank(), dist.get_process_group_ranks(group), group)
    return _by_group[group]


def check_joined(peers: Peers, no_dist: bool) -> None:
    """Without their group, the ranks would each take the others' saves for older ones."""
    place = launch.place_from_environment() if launch.is_surely_a_rank() else None
    is_one_of_many = place is not None and place.world_size > 1
    if is_one_of_many and peers.size == 1 and not no_dist and not dist.is_initialized():
        raise CheckpointError(
            "this job has several ranks and no process group. Save between init_process_group and "
            "destroy_process_group, or pass no_dist=True and a folder of this rank's own."
        )
