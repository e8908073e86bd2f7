"""Hooks into torch and Python that let an unchanged script be recorded."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stepwatch import _core, marks
from stepwatch.hooks import compiler
from stepwatch.options import Options


def framework_paths() -> list[str]:
    """Frames under these paths are never the line that a user wants to see."""
    folders = (Path(torch.__file__).parent, Path(__file__).parent)
    return [*(f"{folder}/" for folder in folders), marks.__file__]


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace `owner.name` with the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def install(hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if marks.state.is_compiling():
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        compiler.keep_eager(hooked, hook, callees_too=False)
        setattr(owner, name, hooked)
        return hooked

    return install


def install_recording_hooks(options: Options) -> None:
    from stepwatch.hooks import collector, devices, exceptions, losses, phases

    gc.callbacks.append(_core.on_collection)
    devices.install()
    exceptions.install()
    losses.install()
    phases.install()
    if options.gc_every is not None:
        collector.install(options.gc_every)
