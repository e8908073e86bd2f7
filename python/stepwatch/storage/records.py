"""Brings a record to where the reader can open it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def on_disk(place: str | os.PathLike[str]) -> Iterator[Path]:
    yield Path(os.path.expanduser(place))  # noqa: PTH111
