"""Compiles the fake device against the installed torch, once."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import torch

_SOURCE_DIR = Path(__file__).parent


def build() -> Path:
    """Returns the compiled library, compiling it first unless it is cached."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache_home / "stepwatch-dev" / "fake-device" / f"{_fingerprint()}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Ranks start together; one compiles for all.
        if not library.exists():
            partial = library.with_suffix(".partial")
            subprocess.run(_command(partial), check=True)
            partial.replace(library)
    return library


def _fingerprint() -> str:
    versions = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted([*_SOURCE_DIR.glob("*.h"), *_SOURCE_DIR.glob("*.cc"), Path(__file__)]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _command(output: Path) -> list[str]:
    torch_dir = Path(torch.__file__).parent
    return [
        os.environ.get("CXX", "c++"),
        *("-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(torch_dir / "include")),
        *("-isystem", sysconfig.get_path("include")),
        str(_SOURCE_DIR / "module.cc"),
        *(f"-L{torch_dir / 'lib'}", "-lc10", "-ltorch_cpu"),
        *("-o", str(output)),
    ]
