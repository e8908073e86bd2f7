"""Self-checks of the fake accelerator. Loading it changes torch for good, hence subprocesses."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import math, sys, time
import pytest, torch, torch.distributed as dist
import fake_device

fake_device.load()
tensor = torch.empty(4, device="fake")

def recorded_event(timed=False):
    event = torch.Event("fake", enable_timing=timed)
    event.record()
    return event

def join_world():
    store, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("fakeccl", f"file://{store}", rank=rank, world_size=size)
    return rank
"""


@pytest.fixture
def run_ranks(tmp_path):
    def run(body: str, size: int = 1) -> None:
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), str(tmp_path / "store")]
        search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        env = {**os.environ, "PYTHONPATH": search_path}
        ranks = [subprocess.Popen([*command, str(i), str(size)], env=env) for i in range(size)]
        try:
            # The limit leaves room for the first compilation.
            assert [rank.wait(timeout=180) for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()

    return run


def test_events_follow_cudas_rules_and_a_stuck_stream_does_not_block_exit(run_ranks):
    run_ranks("""
        torch.ones(2, requires_grad=True).sum().backward()
        torch.accelerator.synchronize()
        assert torch.Event("fake").query()
        start, untimed = recorded_event(timed=True), recorded_event()
        fake_device.kernel(0.01)
        end = recorded_event(timed=True)
        fake_device.marker().synchronize()
        elapsed = start.elapsed_time(end)
        assert 0 < elapsed == torch.tensor(elapsed, dtype=torch.float32).item()
        pytest.raises((RuntimeError, ValueError), start.elapsed_time, untimed)

        with fake_device.side_stream():
            fake_device.kernel(math.inf)
            end.record()
        recorded_event().synchronize()
        assert not end.query()
        pytest.raises(RuntimeError, start.elapsed_time, end)

        end.wait()
        blocked = recorded_event()
        time.sleep(0.05)
        assert not blocked.query()
        assert fake_device.counters() == dict(
            events_created=5, events_recorded=6, timed_events_recorded=3,
            host_synchronizations=2, capture_violations=0)
    """)


def test_capture_drops_work_and_frozen_queries_stall_the_watchdog(run_ranks):
    run_ranks("""
        join_world()
        with fake_device.capture():
            stream = torch.accelerator.current_stream()
            assert not hasattr(stream, "is_capturing") or stream.is_capturing()
            fake_device.kernel(math.inf)
            captured = dist.all_reduce(tensor, async_op=True).get_future_result()
            pytest.raises(RuntimeError, recorded_event().query)
        assert fake_device.counters()["capture_violations"] == 1

        fake_device.freeze_queries(True)
        result = dist.all_reduce(tensor, async_op=True).get_future_result()
        fake_device.synchronize()
        time.sleep(0.25)
        assert not result.done()
        fake_device.freeze_queries(False)
        assert result.wait() == 0 and not captured.done()
        dist.destroy_process_group()
    """)


def test_operations_finish_only_when_members_agree_and_the_fabric_is_whole(run_ranks):
    body = """
        rank = join_world()
        peer, double = 1 - rank, torch.empty(8, device="fake")
        synchronous = dist.AllreduceOptions()
        synchronous.asyncOp = False
        assert dist.group.WORLD.allreduce([tensor], synchronous) is None
        with fake_device.capture():
            if rank == 0:
                dist.all_reduce(tensor)
        dist.broadcast(tensor, src=0)
        dist.all_gather_into_tensor(double, tensor)
        dist.reduce_scatter_tensor(tensor, double, async_op=True).wait()
        (dist.recv if rank else dist.send)(tensor, peer)
        exchange = [dist.P2POp(op, tensor, peer) for op in (dist.isend, dist.irecv)]
        [batch] = dist.batch_isend_irecv(exchange)
        assert batch.get_future_result().wait() == 0
        dist.barrier()

        sizes, kinds, cut = (dist.new_group([0, 1]) for _ in range(3))
        stuck = [
            dist.all_reduce(double if rank else tensor, group=sizes, async_op=True),
            kinds.allreduce(tensor) if rank else kinds.broadcast(tensor, 0),
        ]
        dist.barrier(async_op=True).wait()
        if rank == 1:
            fake_device.cut_fabric()
        stuck.append(dist.all_reduce(tensor, group=cut, async_op=True))
        time.sleep(0.3)
        for work in stuck:
            assert work.wait() and work.get_future().done()
            assert not work.is_completed() and not work.get_future_result().done()
        assert not any(fake_device.counters().values())
    """
    run_ranks(body, size=2)
