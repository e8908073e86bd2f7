"""Where a record or checkpoints go."""

import os
from pathlib import Path

Location = Path


def parse_location(value: str | os.PathLike[str]) -> Location:
    if "://" in os.fspath(value):
        raise ValueError(f"{value!r} is a URL; give a folder on a local or shared file system")
    return Path(value).expanduser().absolute()
