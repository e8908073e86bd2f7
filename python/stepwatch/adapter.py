"""Compiles the adapter, the only code that includes torch's headers, for the installed torch.

torch's C++ ABI changes with every minor version, and a stale build imports and then crashes. So
a build is found only under a key that names torch's exact build.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from stepwatch import _core
from stepwatch.messages import say

_PACKAGE = Path(_core.__file__).parent
_SOURCE = _PACKAGE / "adapter_source"
_TORCH = Path(torch.__file__).parent
_OLDEST_TORCH = (2, 11)


class SetupError(RuntimeError):
    """The adapter cannot be built here; the message says what to do."""


def ensure() -> Path:
    """The adapter for this torch, built now if need be."""
    _check_torch()
    folders = [_PACKAGE / "adapters", _user_cache()]
    name = f"{_key()}.so"
    for folder in folders:
        if os.access(folder / name, os.R_OK):
            return folder / name
    compiler = _find_compiler()
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / "build.lock").open("a")
        except OSError:
            continue
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # unlike a lock file, it dies with its holder
            if not (folder / name).exists():
                _compile(compiler, folder / name)
        return folder / name
    raise SetupError(
        f"cannot write the torch adapter to {folders[0]} or {folders[1]}. Run `stepwatch setup` "
        "as the user who installed stepwatch, or point XDG_CACHE_HOME at a writable folder."
    )


def _check_torch() -> None:
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    if (major, minor) < _OLDEST_TORCH:
        raise SetupError(f"torch {torch.__version__} is too old; install torch 2.11 or newer.")
    if not torch.distributed.is_available():
        raise SetupError("this torch was built without torch.distributed; install one that has it.")


def _user_cache() -> Path:
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user with no name)
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "stepwatch", "adapters")


def _key() -> str:
    # The size tells apart two builds from a modified tree, which share all the rest.
    library_size = (_TORCH / "lib" / "libtorch_cpu.so").stat().st_size
    build = (str(torch.__version__), torch.version.git_version, _abi_flag(), library_size)
    digest = hashlib.sha256(repr(build).encode())
    for source in sorted(_SOURCE.glob("*/*")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _abi_flag() -> str:
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise SetupError(
        f"a C++20 compiler is needed once, to build the adapter for torch {torch.__version__}, and "
        f"{f'CXX={chosen[0]} was not' if chosen else 'none was'} found. Install one (`apt-get "
        "install g++` or `dnf install gcc-c++`), or run `stepwatch setup` when the image is built."
    )


def _compile(compiler: list[str], target: Path) -> None:
    say(f"building the adapter for torch {torch.__version__}; this happens once")
    draft = target.with_suffix(".draft")
    # One translation unit, because parsing torch's headers is most of the time.
    unit = "".join(f'#include "torch/{path.name}"\n' for path in sorted(_SOURCE.glob("torch/*.cc")))
    # conda keeps the headers of torch's dependencies under its prefix.
    includes = [_TORCH / "include", Path(sys.prefix, "include")]
    command = [
        *compiler,
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", _abi_flag()),
        *("-iquote", str(_SOURCE), "-isystem", str(includes[0]), "-idirafter", str(includes[1])),
        *("-x", "c++", "-", "-o", str(draft), f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    result = subprocess.run(
        command, input=unit, capture_output=True, text=True, errors="replace", cwd=_SOURCE
    )
    if result.returncode != 0:
        raise SetupError(
            f"{compiler[0]} could not build the adapter for torch {torch.__version__}. It needs "
            f"C++20 (g++ 11 or newer); set CXX to choose another compiler.\n{result.stderr[-2000:]}"
        )
    draft.chmod(0o755)
    draft.replace(target)
