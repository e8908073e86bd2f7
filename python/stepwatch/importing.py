"""Faster imports, for stepwatch's own processes. A user's ranks are left alone."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A third of importing torch and of exiting goes on searching its modules for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
