"""Counts the allocations and system calls that stepwatch adds to a step and to a collective.

Each case runs with and without stepwatch, after a warm-up.
Only the training thread is counted: allocations by benchmarks/count_allocations.c, system calls
by strace. Gloo's own futex calls and locks vary from run to run, so futexes are counted apart.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 2000
CASES = ("step", "all_reduce", "all_reduce, async")


def work(folder: str) -> None:
    import torch
    import torch.distributed as dist

    import stepwatch

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.ones(8)
    calls = {
        "step": stepwatch.step(lambda: None),
        "all_reduce": lambda: dist.all_reduce(tensor),
        "all_reduce, async": lambda: dist.all_reduce(tensor, async_op=True).wait(),
    }
    allocations = ctypes.CDLL(None).allocations_of_this_thread
    for case in CASES:
        for _ in range(2):  # the first pass warms up
            before = allocations()
            os.access(f"begin {case}", os.F_OK)  # shows in strace's log
            for _ in range(CALLS):
                calls[case]()
            os.access("end", os.F_OK)
            count = allocations() - before
        Path(folder, case).write_text(str(count))


def measure(folder: Path, counter: Path, **variables: str) -> dict[str, list[float]]:
    """Allocations, futex calls and other system calls, for each call of each case."""
    folder.mkdir()
    log = folder / "strace.log"
    variables |= {"TORCH_FR_BUFFER_SIZE": "0", "GLOO_SOCKET_IFNAME": "lo"}
    command = ["strace", "-o", log, "-E", f"LD_PRELOAD={counter}", sys.executable, __file__, folder]
    subprocess.run(command, env=os.environ | variables, check=True)
    counts = {}
    for case in CASES:
        stretch = log.read_text().rpartition(f'"begin {case}"')[2].partition('"end"')[0]
        lines = stretch.splitlines()[1:-1]
        futexes = sum(line.startswith("futex") for line in lines)
        totals = (int((folder / case).read_text()), futexes, len(lines) - futexes)
        counts[case] = [total / CALLS for total in totals]
    return counts


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        counter = folder / "counter.so"
        source = Path(__file__).with_name("count_allocations.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", counter], check=True)
        bare = measure(folder / "bare", counter)
        watched = measure(folder / "watched", counter, STEPWATCH_DIR=str(folder / "record"))
    headings = ("allocations", "futex calls", "other calls")
    print(f"{'for each call: without, with':30}" + "".join(f"{text:>16}" for text in headings))
    for case in CASES:
        pairs = zip(bare[case], watched[case], strict=True)
        print(f"{case:30}" + "".join(f"{without:9.2f},{added:6.2f}" for without, added in pairs))


if __name__ == "__main__":
    work(sys.argv[1]) if len(sys.argv) > 1 else main()
