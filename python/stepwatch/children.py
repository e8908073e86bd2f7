"""The environment of stepwatch's own processes, which run in `/` so as to pin no folder."""

import os
from pathlib import Path

_PATH_VARIABLES = (
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "FSSPEC_CONFIG_DIR",
    "GOOGLE_APPLICATION_CREDENTIALS",
)


def child_environment() -> dict[str, str]:
    paths = {
        name: str(Path(os.environ[name]).expanduser().absolute())
        for name in _PATH_VARIABLES
        if os.environ.get(name)
    }
    # The script may have put stepwatch on sys.path by hand.
    search_path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    return {**os.environ, **paths, "PYTHONPATH": ":".join(search_path)}
