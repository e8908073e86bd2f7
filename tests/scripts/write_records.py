"""Writes the records that standard input describes, with real rings and monitors and no torch."""

import json
import os
import signal
import sys
from datetime import timedelta

from stepwatch import _core

PATIENCE = timedelta(seconds=60)


def train(plan):
    step = 0
    if (resumed := plan["resumed"]) is not None:
        _core.checkpoint_committed(resumed, f"/ckpt/{resumed}")
        step = resumed + 1
        _core.set_step(step)
    for number in range(step, step + plan["steps"]):
        _core.begin_step()
        _core.end_step(True)
        if number == plan["saved"]:
            _core.checkpoint_written(number, 1000, 0.1, 0.1, 0.1)
            _core.checkpoint_committed(number, f"/ckpt/{number}", _core.monotonic_ns())


def write_node(plan, rank, host):
    began_at = plan["began_at"] + plan["skews"].get(host, 0)
    origin = _core.Origin(plan["launch"], f"{host}-{rank}", plan["job"], f"pod-{rank}", began_at)
    node = _core.Node(plan["dir"].format(host=host), origin, _core.Limits(10, 0, 0, 0.04), False)
    size = len(plan["hosts"])
    node.attach(_core.Identity(rank, size, os.getpid(), host, []), _core.start_recorder(size, []))
    assert node.flush(PATIENCE)
    train(plan)
    node.poll()
    assert node.flush(PATIENCE)
    return node


def end(plan, rank, host, node):
    if plan["fate"] == "finish":
        node.report_exit(rank, 0)
    elif host != plan["culprit"]:
        node.tear_down(_core.Reason.LAUNCHER_SAW_FAILURE, signal.SIGTERM)
    else:
        node.report_exit(rank, {"crash": signal.SIGSEGV, "exit": 3 << 8}[plan["fate"]])
    assert node.close(PATIENCE)


for plan in json.load(sys.stdin):
    nodes = [(*place, write_node(plan, *place)) for place in enumerate(plan["hosts"])]
    if plan["fate"] != "vanish":
        for place in nodes:
            end(plan, *place)
