"""One node's ranks and record, and what can be done to them."""

import signal
import time
from datetime import timedelta

from stepwatch import _core
from stepwatch.launch import Launch, job_id, pod_name
from stepwatch.monitor.announcer import Announcer
from stepwatch.monitor.ending import end_processes, send
from stepwatch.monitor.keeper import Keeper
from stepwatch.monitor.orders import Order
from stepwatch.monitor.probe import Prober
from stepwatch.options import Options

DURABLE_WITHIN_SECONDS = 10.0
_FLUSH_EVERY_SECONDS = 2.0
# Longer than the judge can take from one to the other, in case it is lost between them.
_TEAR_DOWN_TO_END_SECONDS = 45.0
_TEAR_DOWN_TO_END_PULSES = 10


class Local:
    def __init__(self, options: Options, launch: Launch, announcer: Announcer) -> None:
        limits = _core.Limits(
            options.warn_after,
            options.hang_timeout or 0,
            options.startup_timeout or 0,
            options.straggler_threshold,
        )
        origin = _core.Origin(launch.key, launch.node, job_id(), pod_name(), time.time())
        self._keeper = Keeper(options, launch)
        self.node = _core.Node(self._keeper.folder, origin, limits, launch.is_only_node)
        self.prober = Prober(self.node)
        self.is_stopping = False
        self.ended_for: _core.Reason | None = None
        self._announcer = announcer
        self._flushed_at = -_FLUSH_EVERY_SECONDS
        self._end_at: float | None = None

    def tick(self) -> None:
        self.poll()
        now = time.monotonic()
        if now - self._flushed_at >= _FLUSH_EVERY_SECONDS:
            self.flush()
        if self._end_at is not None and now > self._end_at:
            self.carry_out(Order("end"))
        self._announcer.report_storage(self.node.storage_error() or self._keeper.error())

    def poll(self) -> None:
        self.node.poll()
        self.prober.collect_crashes()

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        self.poll()
        self.node.flush(timedelta(0))

    def is_flushing(self) -> bool:
        return self.node.is_writing() or self._keeper.is_behind()

    def tear_down(self, reason: _core.Reason, signal_number: int = 0) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.poll()
            self.node.tear_down(reason, signal_number)

    def carry_out(self, order: Order) -> None:
        if order.action == "tear_down":
            if not self.is_stopping and self.node.running():
                self.ended_for = _core.Reason[order.reason]
                pulses_seconds = _TEAR_DOWN_TO_END_PULSES * self.node.cadence()[0]
                self._end_at = time.monotonic() + _TEAR_DOWN_TO_END_SECONDS + pulses_seconds
            self.tear_down(_core.Reason[order.reason])
        elif order.action in ("look", "look_further"):
            if order.action == "look":
                self.prober.sample_states()
            self.prober.sample_stacks(order.ranks, order.may_disturb)
        elif order.action == "flush":
            self._make_durable(is_last=False)
        elif self._end_at is not None:  # else its launcher is ending the ranks already
            self._end_at = None
            assert self.ended_for is not None
            self._announcer.announce_ending(self.ended_for)
            end_processes(self.node)
        self.poll()

    def kill_frozen_ranks(self) -> None:
        send(self.prober.frozen_pids(), signal.SIGKILL)

    def close(self) -> None:
        self._make_durable(is_last=True)

    def _make_durable(self, is_last: bool) -> None:
        deadline = time.monotonic() + DURABLE_WITHIN_SECONDS
        write = self.node.close if is_last else self.node.flush
        is_written = write(timedelta(seconds=DURABLE_WITHIN_SECONDS))
        keep = self._keeper.close if is_last else self._keeper.catch_up
        is_kept = keep(max(0, deadline - time.monotonic()))
        self._announcer.report_storage(self.node.storage_error() or self._keeper.error())
        self._announcer.report_durability(is_written and is_kept)
