"""What the dispatcher does not see of a device: its start, replays, batches and streams' waits."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from stepwatch import _core
from stepwatch.hooks import wrap


def mark_waits_of(stream_class: type) -> None:
    """FSDP2 waits for its collectives by event. `wait_stream` calls `wait_event` too."""

    @wrap(stream_class, "wait_event")
    def wait_event(original: Callable[..., None], stream: Any, /, event: Any) -> None:
        is_marked = _core.begin_stream_wait(stream.device_index, stream.stream_id)
        try:
            original(stream, event)
        finally:
            if is_marked:
                _core.end_stream_wait()


def name_models(kind: str) -> None:
    """Of all devices, since the rank may not have chosen its own yet. It creates no context."""
    module = getattr(torch, kind)
    with contextlib.suppress(Exception):  # an error here would fail CUDA's initialisation
        for index in range(module.device_count()):
            _core.name_device_model(f"{kind}:{index}", module.get_device_name(index))


def _on_cuda_initialized() -> None:
    name_models("cuda")
    _core.cuda_initialized()


def install() -> None:
    torch.cuda._lazy_call(_on_cuda_initialized)
    mark_waits_of(torch.cuda.Stream)

    @wrap(torch.autograd, "_engine_run_backward")
    def run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """DDP's last bucket would otherwise seem to last until the next recorded call."""
        result = original(*args, **kwargs)
        _core.end_backward()
        return result

    @wrap(torch.cuda.CUDAGraph, "replay")
    def replay(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _core.graph_replayed()
        return result

    @wrap(torch.distributed.ProcessGroup, "_start_coalescing")
    def start_batch(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        torch.ops.stepwatch.begin_batch()

    @wrap(torch.distributed.ProcessGroup, "_end_coalescing")
    def end_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work = None
        try:
            work = original(*args, **kwargs)
        finally:
            watched = torch.ops.stepwatch.end_batch(None if work is None else work.boxed())
        return work if watched is None else torch.distributed.Work.unbox(watched)
