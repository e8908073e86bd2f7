"""A fake accelerator, for testing device code without a GPU.

After `load()`, torch has the device "fake", whose streams run behind the host as CUDA's do, and the
process-group backend "fakeccl", which has NCCL's control flow. Collectives only take time.
"""

import contextlib
import functools
import importlib.util
import types
from collections.abc import Iterator

import torch
import torch.distributed as dist

from fake_device.compiler import build


def load() -> None:
    """Registers the device and the backend, compiling them if need be. Safe to call again."""
    _native()


def kernel(seconds: float) -> None:
    """Enqueues a sleep on the current stream. A huge one, or `math.inf`, is a stuck kernel."""
    _native().kernel(seconds)


def synchronize() -> None:
    """Waits, without the GIL, for what is enqueued on every stream."""
    _native().synchronize()


def marker():
    """Returns the current stream's position; its `synchronize()` waits for it, without the GIL."""
    return _native().marker()


class Stream:
    """What FSDP2 uses of torch.cuda.Stream, built as that is. Its events are markers."""

    device_index = 0

    def __init__(self, stream_id: int | None = None) -> None:
        self.stream_id = _native().new_stream() if stream_id is None else stream_id

    def record_event(self):
        return _native().marker_of(self.stream_id)

    def wait_event(self, event) -> None:
        _native().wait_for(self.stream_id, event)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())


def current_stream() -> Stream:
    return Stream(_native().current_stream())


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    """Makes a stream current, and orders nothing."""
    previous = _native().exchange_stream(chosen.stream_id)
    try:
        yield
    finally:
        _native().exchange_stream(previous)


@contextlib.contextmanager
def side_stream() -> Iterator[None]:
    """Makes a second stream current: ordered after this one on entry, not joined on exit."""
    _side_stream().wait_stream(current_stream())
    with stream(_side_stream()):
        yield


@contextlib.contextmanager
def capture() -> Iterator[None]:
    """Puts the current stream in graph capture: work is dropped, and events are violations."""
    _native().set_capturing(True)
    try:
        yield
    finally:
        _native().set_capturing(False)


def freeze_queries(frozen: bool) -> None:
    """Makes event queries block like a hung driver, the backend watchdog's included."""
    _native().freeze_queries(frozen)


def cut_fabric() -> None:
    """Operations that this process's streams reach from now on finish on no member."""
    _native().cut_fabric()


def ignore_sizes() -> None:
    """Collectives finish whatever sizes the members pass, as NCCL's may. Call it on all ranks."""
    _native().ignore_sizes()


def counters() -> dict[str, int]:
    """Counts what was asked of the device through c10; the backend and these controls add none."""
    return _native().counters()


@functools.cache
def _native() -> types.ModuleType:
    spec = importlib.util.spec_from_file_location("fake_device_native", build())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", _device_module())
    dist.Backend.register_backend("fakeccl", _create_backend, extended_api=True, devices=["fake"])
    return native


@functools.cache
def _side_stream() -> Stream:
    return Stream()


def _device_module() -> types.ModuleType:
    """Returns `torch.fake`, with what torch expects of any accelerator's module."""
    module = types.ModuleType("torch.fake")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.get_device_name = lambda index: "Fake 100"
    module.manual_seed_all = lambda seed: None
    module._is_in_bad_fork = lambda: False
    module._lazy_init = lambda: None  # Without it, torch 2.11 skips accelerator.synchronize().
    return module


def _create_backend(group, _options):
    return _native().create_backend(
        group.store, group.group_rank, group.group_size, group.global_ranks_in_group, group.timeout
    )
