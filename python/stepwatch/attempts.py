"""Makes torchrun's agents agree on each attempt, and gives its workers a store with no old keys.

torchrun keeps one store over restarts, so new workers read their peers' old addresses, and hang.
"""

import contextlib
import json
import secrets
import time
from typing import Any

from torch.distributed import TCPStore

from stepwatch.messages import say

_KEY = "stepwatch/attempt"
_SAY_AFTER_SECONDS = 45
_PATIENCE_SECONDS = 600


def _pause(waited: float) -> None:
    time.sleep(min(0.02 + waited / 20, 1))


class Agreement:
    def __init__(self) -> None:
        self.token = ""  # equal on all nodes, and new with each attempt
        self._workers_store: Any = None
        self._agents_store: Any = None

    def before_rendezvous(self, group: Any) -> None:
        # Dynamic rendezvous then opens a new store, and tells nodes that have just joined of it.
        if hasattr(handler := group.spec.rdzv_handler, "_bootstrap_store_info"):
            handler._bootstrap_store_info = None

    def after_rendezvous(self, group: Any) -> None:
        # torchrun's count of restarts is no use: it differs between agents.
        if group.group_rank == 0:
            port = group.master_port
            if self.token and group.spec.rdzv_handler.get_backend() == "static":
                self._workers_store = TCPStore(
                    group.master_addr, 0, is_master=True, wait_for_workers=False
                )
                port = self._workers_store.port
            group.store.set(_KEY, json.dumps([secrets.token_hex(8), port]))
        self.token, group.master_port = self._next_attempt(group.store)

    def report_failure(self, group: Any) -> None:
        self._agents_store = group.store  # on node 0, it then lasts until the others have read this
        with contextlib.suppress(RuntimeError):  # the store has gone with another node
            group.store.set(f"{_KEY}/{self.token}/failed", "")

    def has_failed_elsewhere(self, group: Any, patience: float) -> bool:
        """Waits for the other nodes' workers. torchrun's own barrier misses those that fail."""
        began, prefix = time.monotonic(), f"{_KEY}/{self.token}"
        with contextlib.suppress(RuntimeError):
            finished = group.store.add(f"{prefix}/finished", 1)
            while finished < group.group_world_size and time.monotonic() - began < patience:
                if group.store.check([f"{prefix}/failed"]):
                    return True
                _pause(time.monotonic() - began)
                finished = group.store.add(f"{prefix}/finished", 0)
        return False

    def _next_attempt(self, store: Any) -> tuple[str, int]:
        began = time.monotonic()
        has_said = False
        while (waited := time.monotonic() - began) < _PATIENCE_SECONDS:
            if store.check([_KEY]):
                token, port = json.loads(store.get(_KEY))
                if token != self.token:
                    return token, port
            if waited > _SAY_AFTER_SECONDS and not has_said:
                has_said = True
                say("waiting for node 0 to begin this attempt; it must use `stepwatch run` too")
            _pause(waited)
        raise TimeoutError(
            f"node 0 did not begin this attempt within {_PATIENCE_SECONDS} s. Launch every node "
            "with `stepwatch run`, and with the same --max-restarts."
        )
