"""What stepwatch adds to a collective and to a step, beside PyTorch's Flight Recorder.

Neither recorder can be switched off inside a process, so each set-up runs in several processes of
its own. All are pinned to one core and take turns at short batches, so they meet the same noise.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

CALLS = 500
ROW = "{:28}{:>9}{:>22}{:>16}{:>7}"
SETUPS = {
    "neither": {"TORCH_FR_BUFFER_SIZE": "0"},
    "Flight Recorder": {"TORCH_FR_BUFFER_SIZE": "2000"},
    "stepwatch": {"TORCH_FR_BUFFER_SIZE": "0", "BENCHMARK_STEPWATCH": "1"},
}
CASES = ("all_reduce", "all_reduce, async", "all_reduce, inference mode", "step", "phase")


def serve(backend: str, folder: str) -> None:
    """Times one batch of the case that each line of input names."""
    import torch
    import torch.distributed as dist

    import stepwatch

    recording = "BENCHMARK_STEPWATCH" in os.environ
    if recording:
        stepwatch.init(folder, warn_after="1h")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    # After the monitor has started, so that it may use the other cores as in a real job.
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), {max(os.sched_getaffinity(os.getppid()))})
    tensor = torch.ones(8, device="cuda" if backend == "nccl" else "cpu")

    def nothing() -> None:
        pass

    def in_phase() -> None:
        with stepwatch.phase("eval"):
            pass

    calls = {
        "all_reduce": lambda: dist.all_reduce(tensor),
        "all_reduce, async": lambda: dist.all_reduce(tensor, async_op=True).wait(),
        "all_reduce, inference mode": lambda: dist.all_reduce(tensor),
        "step": stepwatch.step(nothing) if recording else nothing,
        "phase": in_phase if recording else nothing,
    }

    def batch(call, depth: int) -> float:
        if depth > 0:  # both recorders walk the stack, so it is as deep as a real model's
            return batch(call, depth - 1)
        began = time.perf_counter_ns()
        for _ in range(CALLS):
            call()
        return (time.perf_counter_ns() - began) / CALLS

    for case in map(str.strip, sys.stdin):
        with torch.inference_mode("inference" in case):
            print(f"ns {batch(calls[case], 25)}", flush=True)
        if backend == "nccl":
            torch.cuda.synchronize()
    dist.destroy_process_group()


def ask(worker: subprocess.Popen, case: str) -> float:
    print(case, file=worker.stdin, flush=True)
    return next(float(line[3:]) for line in worker.stdout if line.startswith("ns "))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--processes", type=int, default=5, help="for each set-up")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.backend, arguments.serve)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        workers = [
            (
                setup,
                subprocess.Popen(
                    [
                        sys.executable,
                        __file__,
                        f"--backend={arguments.backend}",
                        f"--serve={folder}/{copy}",
                    ],
                    env={
                        **os.environ,
                        "OMP_NUM_THREADS": "1",
                        "GLOO_SOCKET_IFNAME": "lo",
                        **variables,
                    },
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                ),
            )
            for copy in range(arguments.processes)
            for setup, variables in SETUPS.items()
        ]
        print(
            ROW.format(
                "ns for each call", "neither", "Flight Recorder adds", "stepwatch adds", "ratio"
            )
        )
        for case in CASES:
            rounds = [[ask(worker, case) for _, worker in workers] for _ in range(arguments.rounds)]
            medians = [statistics.median(batches) for batches in zip(*rounds[5:], strict=True)]
            base, peer, own = (
                statistics.median(medians[i :: len(SETUPS)]) for i in range(len(SETUPS))
            )
            peer_adds, own_adds = round(peer - base), round(own - base)
            has_peer = case.startswith("all_reduce")
            ratio = f"{own_adds / peer_adds:.2f}" if has_peer else ""
            print(ROW.format(case, round(base), peer_adds if has_peer else "", own_adds, ratio))
        for _, worker in workers:
            worker.communicate()
    return None


if __name__ == "__main__":
    main()
