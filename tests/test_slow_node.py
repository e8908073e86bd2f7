"""Two nodes on loopback, of which one is slow."""

from jobs import STEPWATCH, TESTS, free_port, gist


def test_a_slow_node_is_one_finding_with_all_its_ranks(job):
    launch = (f"--dir={job.record}", "--nnodes=2", "--nproc-per-node=2")
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    script = TESTS / "scripts" / "slow_node.py"
    for node, host in enumerate(["quick", "slow"]):
        command = (*STEPWATCH, "run", *launch, *meeting, f"--node-rank={node}", script)
        job.start(*command, SLURMD_NODENAME=host)
    assert job.wait() == [0, 0]
    assert [rank.host for rank in job.report.ranks] == ["quick", "quick", "slow", "slow"]
    assert gist(job.report) == [("straggler", "compute", [2, 3])]
    assert job.report.findings[0].hosts == ["slow"]
