"""Saves to the URL in argv[2], as the function named in argv[1] says. Ranks share no folder."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import stepwatch

RANK = int(os.environ.get("RANK", 0))
SPOOL = Path(f"spool-{RANK}").absolute()
os.environ["STEPWATCH_SPOOL"] = str(SPOOL)


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def outcome(action):
    try:
        action()
    except stepwatch.CheckpointError as error:
        return str(error)
    return None


def sharded_state():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    own = torch.arange(64.0).chunk(dist.get_world_size())[RANK].clone()
    return {"weights": DTensor.from_local(own, mesh, [Shard(0)])}, own


def train(own):
    """After n steps, the weights are arange(64) + n."""
    with stepwatch.step():
        dist.all_reduce(torch.ones(1))
        own += 1


def outage(url):
    state, own = sharded_state()
    checkpoints = stepwatch.Checkpointer(url, backlog=2)
    assert checkpoints.load(state) is None
    stepwatch.set_step(1)
    train(own)
    checkpoints.save(1, state).wait()
    metadata = stepwatch.async_save(state, checkpoint_id=f"{url}-other/x").result()
    seen = {"async_save": list(metadata.state_dict_metadata)}
    dist.barrier()
    print("stop the store", flush=True)
    await_file("stopped")
    saves = {}
    for step in range(2, 8):
        train(own)
        saves[step] = checkpoints.save(step, state)
    saves[7].make_way()
    seen["done_in_outage"] = [step for step, saved in saves.items() if saved.done()]
    seen["superseded"] = [step for step, saved in saves.items() if saved.superseded]
    Path(f"saved-{RANK}").touch()
    checkpoints.wait()
    seen["wait_for_superseded"] = outcome(saves[3].wait)

    train(own)
    spoiled = {**state, "value": (lambda: 0) if RANK == 1 else 0}
    seen["failure"] = outcome(lambda: checkpoints.save(8, spoiled).wait())
    train(own)
    checkpoints.save(9, state).wait()
    own.zero_()
    seen["loaded"] = [checkpoints.load(state, step=6), own[0].item()]
    Path(f"seen-{RANK}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


def steady(url):
    """Ten steps a second at most, and a save every hundred, until the file `enough` appears."""
    state, own = sharded_state()
    checkpoints = stepwatch.Checkpointer(url)
    checkpoints.load(state)
    stepwatch.set_step(1)
    step, is_over = 0, torch.zeros(1)
    while not is_over:
        step += 1
        train(own)
        time.sleep(0.1)
        if step % 100 == 1:
            checkpoints.save(step, state)
        if RANK == 0:
            print(f"step {step}.", flush=True)
        dist.all_reduce(is_over.fill_(Path("enough").exists()))
    dist.destroy_process_group()


def waits_for_a_slow_upload(url):
    checkpoints = stepwatch.Checkpointer(url)
    checkpoints.save(0, {"weights": torch.zeros(1)}).wait()
    for _ in range(3):
        with stepwatch.step():
            time.sleep(0.01)
    checkpoints.save(3, {"weights": torch.zeros(3 << 20)}).wait()


def exits(url):
    stepwatch.Checkpointer(url, timeout="2s").save(5, {"weights": torch.full([4], 5.0)})


def is_killed(url):
    stepwatch.Checkpointer(url).save(5, {"weights": torch.zeros(4)}).make_way()
    os.kill(os.getpid(), 9)


globals()[sys.argv[1]](sys.argv[2])
