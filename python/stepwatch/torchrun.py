"""Runs torchrun itself, with an agent that keeps the monitor informed."""

import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import (
    SignalException,
    _terminate_process_handler,
)
from torch.distributed.launcher import api as launcher_api

from stepwatch import _core, exit_codes, hooks, rank
from stepwatch.attempts import Agreement
from stepwatch.launch import Launch, Meeting
from stepwatch.messages import say
from stepwatch.monitor import channel, client
from stepwatch.options import Options
from stepwatch.stops.relay import LauncherEnd
from stepwatch.stops.request import HELD_SIGNALS, Request

_MONITOR_EXIT_SECONDS = 120  # it sees the other nodes out, and then flushes
_LOOK_SECONDS = 0.05


class _Over(Exception):
    """Takes torchrun out of its loop, with no restart, and no wait for the other agents."""

    def __init__(self, status: int = exit_codes.FINISHED) -> None:
        self.status = status


class _Attempt:
    """One start of this node's workers, and its monitor. A lost monitor harms nothing."""

    def __init__(self, options: Options, launch: Launch) -> None:
        name = secrets.token_hex(8)
        self._monitor = client.start(channel.listen(name), options, launch, has_launcher=True)
        self._connection: client.Connection | None = client.Connection(name)
        os.environ[client.ADDRESS_VARIABLE] = name
        self.relay = LauncherEnd(options.grace)
        self._pids: dict[int, int] = {}
        self._wait_statuses: dict[int, int] = {}
        self._stopped = False

    def expect(self, pids: dict[int, int], world_size: int, meeting: Meeting) -> None:
        self._pids = pids
        paths = hooks.framework_paths()
        self._ask(
            "expect",
            pids=list(pids.items()),
            world_size=world_size,
            framework_paths=paths,
            meeting=meeting,
        )

    def has_failed(self) -> bool:
        """Peeks at the workers without reaping them, which is torchrun's to do."""
        for number in self._pids.keys() - self._wait_statuses.keys():
            with contextlib.suppress(ChildProcessError):
                options = os.WEXITED | os.WNOHANG | os.WNOWAIT
                if ended := os.waitid(os.P_PID, self._pids[number], options):
                    exited = ended.si_code == os.CLD_EXITED
                    self._wait_statuses[number] = ended.si_status << (8 if exited else 0)
        if self._connection is not None and self._monitor.poll() is not None:
            self._lose_monitor(f"it exited with status {self._monitor.returncode}")
        return any(self._wait_statuses.values())

    def note_failures(self, failures: dict[int, Any]) -> None:
        """For a worker that ended between our peek and torchrun's look."""
        for number, failure in failures.items():
            code = failure.exitcode
            self._wait_statuses.setdefault(number, -code if code < 0 else code << 8)

    def was_ended(self) -> bool:
        """Whether the monitor has ended the workers."""
        return bool(self._ask("act").get("has_ended"))

    def see_out(self, have_returned: Callable[[], bool]) -> None:
        """Lets workers that are stopping in order do so. Returns only if the stop is called off.

        `have_returned` is for workers that are functions, and wait for torchrun before they exit.
        """
        relay = self.relay
        while request := relay.request:
            has_failed, have_exited = self.has_failed(), self._have_exited()
            relay.poll()  # after the exits, so that what a worker said before its exit is known
            if have_exited or (not has_failed and have_returned()):
                self._stopped = True
                raise _Over
            if self._has_failed_to_stop(relay.told or request):
                if not relay.told and not relay.signal:
                    raise _Over
                relay.start_grace()
            if relay.is_overdue():
                say(f"the job has not stopped for {request} within --grace, so it is ended")
                if relay.signal:
                    _terminate_process_handler(relay.signal, None)
                raise _Over
            time.sleep(_LOOK_SECONDS)

    def end_relay(self) -> None:
        """A signal that came just now is not lost."""
        self.relay.close()
        if self.relay.signal:
            _terminate_process_handler(self.relay.signal, None)

    def stop(self, signal_number: int, will_restart: bool) -> None:
        """Returns once the evidence is durable. `signal_number` is 0 unless we got one."""
        if not self._stopped:
            self._stopped = True
            self.has_failed()
            exits = list(self._wait_statuses.items())
            self._ask("stop", signal=signal_number, will_restart=will_restart, exits=exits)

    def finish(self, status: int) -> int:
        """Waits for the last flush. Returns the exit code, given torchrun's own."""
        self.relay.close()
        reply = self._ask("finish", exits=list(self._wait_statuses.items()))
        try:
            self._monitor.wait(_MONITOR_EXIT_SECONDS if self._connection else 0)
        except subprocess.TimeoutExpired:
            self._monitor.kill()
        request, ended_for = self.relay.request, reply.get("ended_for")
        has_failed = status != exit_codes.FINISHED or ended_for or any(self._wait_statuses.values())
        if (told := self.relay.told) and not told.signal and self._has_failed_to_stop(told):
            return exit_codes.FAILED  # as when the last save did
        # A job may have come to its end before a request reached it. After a signal, a status of 0
        # may be a handler's.
        if request is not None and (self.relay.told or request.signal or has_failed):
            return request.exit_code
        if status == exit_codes.PREEMPTED:
            return status
        if ended_for:
            has_hung = ended_for != _core.Reason.LAUNCHER_SAW_FAILURE.name
            return exit_codes.HUNG if has_hung else exit_codes.FAILED
        if not has_failed:
            return exit_codes.FINISHED
        return exit_codes.PREEMPTED if reply.get("was_preempted") else exit_codes.FAILED

    def _has_failed_to_stop(self, request: Request) -> bool:
        return bool(set(self._wait_statuses.values()) - {0, request.exit_code << 8})

    def _have_exited(self) -> bool:
        # torchrun may have reaped one before we could peek.
        unseen = self._pids.keys() - self._wait_statuses.keys()
        return not any(Path(f"/proc/{self._pids[number]}").exists() for number in unseen)

    def _ask(self, request: str, **fields: Any) -> channel.Message:
        if self._connection is not None:
            try:
                return self._connection.ask(request, **fields)
            except TimeoutError:
                pass  # it may be ending a large job, and will still act on the request
            except (OSError, RuntimeError) as error:
                self._lose_monitor(str(error))
        return {}

    def _lose_monitor(self, why: str) -> None:
        self._connection = None
        say(f"THE MONITOR IS GONE ({why}). Training goes on, unrecorded.")


class _Attempts:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.current: _Attempt | None = None

    def begin(self, group: Any, token: str) -> _Attempt:
        placed = {"GROUP_RANK": str(group.group_rank), "LOCAL_WORLD_SIZE": str(len(group.workers))}
        launch = Launch.of(placed, group.workers[0].world_size)
        self.current = _Attempt(self._options, dataclasses.replace(launch, key=token))
        return self.current

    def finish(self, status: int = exit_codes.FAILED) -> int:
        attempt, self.current = self.current, None
        return status if attempt is None else attempt.finish(status)


def _watched_agent(attempts: _Attempts) -> type:
    agreement = Agreement()

    class WatchedAgent(LocalElasticAgent):  # type: ignore[misc]
        _exit_barrier_timeout: float

        def _rendezvous(self, worker_group: Any) -> None:
            attempts.finish()
            agreement.before_rendezvous(worker_group)
            super()._rendezvous(worker_group)
            agreement.after_rendezvous(worker_group)

        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            attempt = attempts.begin(worker_group, agreement.token)
            pids: dict[int, Any] = super()._start_workers(worker_group)
            # For between attempts. Not sooner: the first rendezvous blocks where no handler runs.
            for number in HELD_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _terminate_process_handler)
            attempt.relay.hold_signals(_terminate_process_handler)
            workers = worker_group.workers
            attempt.expect(
                {w.global_rank: pids[w.local_rank] for w in workers},
                workers[0].world_size,
                Meeting(worker_group.master_addr, worker_group.master_port),
            )
            return pids

        def _monitor_workers(self, worker_group: Any) -> Any:
            attempt, look = attempts.current, super()._monitor_workers
            assert attempt is not None
            has_failed = attempt.has_failed()
            attempt.relay.poll()
            are_functions = callable(worker_group.spec.entrypoint)
            attempt.see_out(
                lambda: are_functions and look(worker_group).state != WorkerState.HEALTHY
            )
            # On a failure torchrun ends the other workers inside its very look at them.
            if has_failed:
                attempt.stop(0, will_restart=self._remaining_restarts > 0)
            result = look(worker_group)
            if result.state == WorkerState.HEALTHY:
                return result
            attempt.note_failures(result.failures)
            attempt.end_relay()
            # SIGTERM handlers that exit with 0 must not make a hang look like success.
            has_succeeded = result.state == WorkerState.SUCCEEDED and not attempt.was_ended()
            if has_succeeded and not self._has_failed_elsewhere(worker_group):
                return result
            agreement.report_failure(worker_group)
            if result.state != WorkerState.SUCCEEDED:
                return result
            if self._remaining_restarts == 0:
                raise _Over(exit_codes.FAILED)
            return RunResult(WorkerState.FAILED)

        def _has_failed_elsewhere(self, worker_group: Any) -> bool:
            began = time.monotonic()
            patience: float = self._exit_barrier_timeout
            if agreement.has_failed_elsewhere(worker_group, patience):
                say("this node's workers have finished, but those of another node failed")
                return True
            self._exit_barrier_timeout = max(1, patience - (time.monotonic() - began))
            return False

        def _restart_workers(self, worker_group: Any) -> None:
            if attempts.current is not None:  # as when another node wants to join
                attempts.current.end_relay()
                attempts.current.stop(0, will_restart=True)
            super()._restart_workers(worker_group)

        def _shutdown(self, *args: Any, **kwargs: Any) -> None:
            error = sys.exc_info()[1]
            if attempts.current is not None and self._worker_group.state != WorkerState.SUCCEEDED:
                signal_number = error.sigval if isinstance(error, SignalException) else 0
                attempts.current.stop(signal_number, will_restart=False)
            super()._shutdown(*args, **kwargs)

    return WatchedAgent


def run(options: Options, arguments: Any) -> int:
    """Returns one of `exit_codes`."""
    os.environ.update(options.as_environment())
    os.environ.pop(rank.OWNER_VARIABLE, None)
    if arguments.run_path and arguments.start_method == "fork":
        rank.arm(options)  # forked workers do not import torch again
    attempts = _Attempts(options)
    launcher_api.LocalElasticAgent = _watched_agent(attempts)
    status = exit_codes.FINISHED
    try:
        torchrun.record(torchrun.run)(arguments)
    except _Over as over:
        status = over.status
    except SignalException as error:
        say(f"the launcher got {error.sigval.name}")
        status = exit_codes.PREEMPTED
    except Exception:
        # Printed here, so that the verdict comes after it.
        sys.excepthook(*sys.exc_info())
        status = exit_codes.FAILED
    finally:
        # torchrun's handlers are still in place, and a second signal must not cost the flush.
        for number in (*HELD_SIGNALS, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        status = attempts.finish(status)
    return status
