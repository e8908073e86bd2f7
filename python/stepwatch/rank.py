"""Starts and ends the recording in a training process."""

import atexit
import contextlib
import ctypes
import dataclasses
import faulthandler
import multiprocessing
import os
import signal
import threading

import torch

from stepwatch import _core, adapter, hooks, launch, live, marks
from stepwatch.hooks import compiler, distributed, exceptions, optimizer
from stepwatch.launch import Meeting, Place
from stepwatch.messages import say
from stepwatch.monitor import client
from stepwatch.options import Options

# Loader workers and other children inherit RANK; this tells them that they are not that rank.
OWNER_VARIABLE = "STEPWATCH_RANK_PID"
_PR_SET_PTRACER = 0x59616D61

_options: Options | None = None
_attempted = False
_place: Place | None = None
_monitor: client.Connection | None = None
_talking = threading.Lock()  # to the monitor


def arm(options: Options) -> None:
    """Record from the moment that this process shows itself to be a rank."""
    global _options
    if _attempted or os.environ.get(OWNER_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return
    was_armed, _options = _options is not None, options
    if not was_armed:
        marks.state.armed = True
        compiler.install()
        compiler.keep_eager(_attach_at_first_step, live.findings)
        marks.state.attach_late = _attach_at_first_step
        os.register_at_fork(after_in_child=_forget_in_child)
        optimizer.install()
        distributed.install(_attach)
    if torch.distributed.is_initialized():
        _attach(Place(torch.distributed.get_rank(), torch.distributed.get_world_size()))
        distributed.declare_existing_groups()
    elif launch.is_surely_a_rank() and (place := launch.place_from_environment()):
        _attach(place)


def options() -> Options:
    """Also where nothing is recorded."""
    try:
        return _options or Options.resolve({})
    except ValueError as error:
        say(f"stopping goes by the default options: {error}")
        return Options()


def monitor_pid() -> int:
    """0 without one."""
    return _monitor.pid if _monitor is not None and marks.state.recording else 0


def tell_monitor(**news: object) -> None:
    """Never waits."""

    def tell(monitor: client.Connection) -> None:
        with _talking, contextlib.suppress(OSError, RuntimeError):
            monitor.ask("act", (), **news)

    if monitor_pid():
        threading.Thread(target=tell, args=[_monitor], daemon=True).start()


def _attach_at_first_step() -> None:
    place = launch.place_from_environment()
    if multiprocessing.parent_process() is None or launch.is_surely_a_rank():
        _attach(place or Place(0, 1))


def _attach(place: Place, meeting: Meeting | None = None) -> Place | None:
    """Start recording, once. Returns the place that is being recorded, if any."""
    global _attempted, _monitor, _place
    if not _attempted and _options is not None:
        _attempted = True
        marks.state.attach_late = None
        os.environ[OWNER_VARIABLE] = str(os.getpid())
        try:
            _monitor = _start(place, _options)
            _place = place
        except Exception as error:
            say(f"rank {place.rank} is NOT RECORDING, and training goes on: {error}")
            client.decline(place)
    if _place is not None and _monitor is not None:
        with _talking:
            _monitor.meet_at(meeting or Meeting.from_environment())
    return _place


def _start(place: Place, options: Options) -> client.Connection:
    if options.dir is None:
        options = dataclasses.replace(options, dir=launch.default_directory("default"))
    library = adapter.ensure()
    ring = _core.start_recorder(place.world_size, hooks.framework_paths())
    _core.load_adapter(library)

    stack_dumps = _core.create_memory_file("stepwatch-stacks")
    dump_signal = signal.SIGRTMIN + 5
    if signal.getsignal(dump_signal) == signal.SIG_DFL:
        faulthandler.register(dump_signal, stack_dumps, all_threads=True)
    else:
        dump_signal = 0
    monitor = client.attach(options, place, hooks.framework_paths(), dump_signal, ring, stack_dumps)
    # Where Yama allows only ancestors to read a process, this lets the monitor read our stacks.
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(monitor.pid), 0, 0, 0)

    _core.install_process_hooks(dump_signal)
    hooks.install_recording_hooks(options)
    atexit.register(_finish, monitor)
    live.board = monitor.board
    marks.start_recording()
    return monitor


def _finish(monitor: client.Connection) -> None:
    if marks.state.recording:
        exceptions.record_last()
        _core.leave()
        _core.stop_polling()
        with _talking:
            monitor.wait_for_flush()


def _forget_in_child() -> None:
    global _place
    marks.state.recording = False
    _place = None
