"""Runs clang-tidy on all C and C++: `tidy.py CLANG_TIDY BUILD_FOLDER`.

Parsing the libraries' headers is most of the time, so the sources of a folder are checked as one
translation unit. That also covers the adapter and the fake device, which CMake does not build.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

ROOT = Path(__file__).absolute().parents[1]
TORCH = Path(importlib.util.find_spec("torch").origin).parent
SYSTEM_HEADERS = (TORCH / "include", pybind11.get_include(), sysconfig.get_path("include"))
# The slowest first.
UNITS = (
    ["tests/fake_device/*.cc"],
    ["csrc/torch/*.cc"],
    ["tests/cpp/*/*.cc", "benchmarks/*.cc"],
    ["csrc/bindings/*.cc"],
    ["csrc/analysis/*.cc"],
    ["csrc/analysis/speed/*.cc"],
    ["csrc/checkpoint/*.cc"],
    ["csrc/record/*.cc", "csrc/recorder/*.cc", "csrc/telemetry/*.cc", "csrc/watch/*.cc"],
    ["tests/fake_cuda/*.cc"],
    ["csrc/recorder/*.c"],
    ["benchmarks/*.c"],
    ["tests/fake_storage/*.c"],
)


def check(patterns: list[str]) -> bool:
    sources = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    unit = Path(sys.argv[2], f"tidy-{UNITS.index(patterns)}{sources[0].suffix}")
    unit.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    flags = [f"-isystem{folder}" for folder in SYSTEM_HEADERS]
    flags += [f"-iquote{ROOT / folder}" for folder in ("csrc", "tests/cpp")]
    flags += ["-std=c++20"] if unit.suffix == ".cc" else []
    # libstdc++ 12 trips the first; the second, virtuals that only some versions of torch have.
    flags += ["-Wno-deprecated-declarations", "-Wno-inconsistent-missing-override"]
    command = [sys.argv[1], "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout, end="")
    return result.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(check, UNITS))))
