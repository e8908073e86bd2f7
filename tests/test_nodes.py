"""One verdict for a job of several nodes, which share no folder and no memory."""

import os
import signal

import pytest
from cluster import Cluster
from jobs import gist

from stepwatch.drills import DRILLS

HUNG = 70
ONE_OF_EACH_KIND = ["never-joins", "second-group", "extra-collective", "sigkill", "slow-shard"]
OTHER_DRILLS = [
    *("sigstop", "two-culprits", "torch-timeout", "uneven-inputs", "missing-send", "silent-swap"),
    *("slow-rank-in-pipeline", "heavy-garbage", "busy-neighbour", "unequal-stages", "slow-link"),
    *("nan-loss", "long-evaluation"),
]
TIMEOUTS = {"--hang-timeout": 5, "--startup-timeout": 40}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster
        print(cluster.output)  # pytest shows it if the test failed


def ranks_on(report, node):
    return [rank.rank for rank in report.ranks if rank.host == node.folder.name]


@pytest.mark.parametrize("rendezvous", ["static", pytest.param("c10d", marks=pytest.mark.soak)])
def test_a_hang_is_named_and_all_nodes_start_again_from_the_checkpoint(cluster, rendezvous):
    cluster.run("hangs_once", "--hang-timeout=5", "--max-restarts=1", rendezvous=rendezvous)
    judge = cluster.begin()
    assert cluster.wait() == [0, 0, 0]
    assert all(f"with {3**8}\n" in node.output for node in cluster.nodes)
    assert [node for node in cluster.nodes if "HANG at step 5: rank 1" in node.output] == [judge]
    for nodes in (cluster.nodes, [judge]):
        (hang,) = cluster.read(nodes, attempt=1).findings
        assert (hang.kind, hang.ranks, hang.job_id) == ("rank_stalled", [1], "77")
        assert hang.location.function == "hangs_once"
        assert hang.detected_at
    assert hang.hosts == [cluster.read(attempt=1).ranks[1].host]
    assert [rank.steps for rank in cluster.read().ranks] == [4, 4, 4]


def test_slurm_tasks_name_and_end_a_frozen_rank_zero_whose_store_froze_with_it(cluster):
    cluster.run_as_slurm_tasks("frozen_rank_zero", STEPWATCH_HANG_TIMEOUT=5)
    judge = cluster.begin()
    assert all(status != 0 for status in cluster.wait())
    assert "HANG at step 5: rank 0 (n0)" in judge.output
    assert gist(cluster.read([judge])) == gist(cluster.read()) == [("rank_stalled", "frozen", [0])]


def test_a_dead_node_is_named_though_its_record_died_with_it(cluster):
    cluster.run("no_fault", rendezvous="c10d")
    judge = cluster.begin()
    dead = next(node for node in cluster.nodes[1:] if node is not judge)
    dead.wait_for_output("training")
    cluster.power_off(dead)
    cluster.wait()
    report = cluster.read([node for node in cluster.nodes if node is not dead])
    assert (
        gist(report) == gist(cluster.read()) == [("node_lost", "vanished", ranks_on(report, dead))]
    )
    assert report.findings[0].hosts == [dead.folder.name]
    assert f"{dead.folder.name} (rank {ranks_on(report, dead)[0]}) went silent" in judge.output


def test_the_others_flush_when_the_node_of_the_store_dies(cluster):
    cluster.run("no_fault")
    judge = cluster.begin()
    judge.wait_for_output("training")
    cluster.power_off(judge)
    assert cluster.wait()[1:] == [1, 1]
    for nodes in (cluster.nodes, cluster.nodes[1:], cluster.nodes[2:]):
        assert gist(cluster.read(nodes)) == [("node_lost", "vanished", [0])]


@pytest.mark.parametrize("cut_off", [2, pytest.param(0, marks=pytest.mark.soak)])
def test_a_cut_link_is_told_from_a_dead_node(cluster, cut_off):
    if not cluster.separate_networks():
        pytest.skip("needs `ip`, and the right to make network and time namespaces")
    cluster.run("no_fault", "--hang-timeout=8")
    judge = cluster.begin()
    cluster.nodes[cut_off].wait_for_output("training")
    cluster.network.cut(cut_off)
    assert judge.wait() == [HUNG]
    for node in cluster.nodes[1:]:
        if cut_off == 0 or node is cluster.nodes[cut_off]:
            node.wait_for_output("NODE LOST")
            assert "ending the job" not in node.output
            cluster.wait_until_recorded(node, "node_lost")
        else:
            assert node.wait() == [HUNG]
    assert gist(cluster.read()) == [("node_lost", "network", [cut_off])]


@pytest.mark.soak
def test_a_job_outlives_a_monitor_and_is_never_ended_for_it(cluster):
    cluster.run("no_fault", "--hang-timeout=5")
    judge = cluster.begin()
    judge.wait_for_output("training")
    os.kill(*cluster.nodes[1].live_pids("stepwatch.monitor"), signal.SIGKILL)
    cluster.wait_for_steps(400)
    assert "NODE LOST" not in cluster.output
    assert cluster.read().findings == []


def check_drill(cluster, drill):
    if (
        drill.kind == "rendezvous_hang"
    ):  # with no launcher, nothing can end the rank that never came
        cluster.wait_for_output("the verdict, also in").wait()
    else:
        cluster.begin()
        statuses = cluster.wait()
        assert (statuses == [0] * len(statuses)) == drill.runs_to_its_end
        assert "Error waiting on exit barrier" not in cluster.output
    findings = cluster.read([node for node in cluster.nodes if node.record.exists()]).findings
    assert {finding.kind for finding in findings} == {drill.kind} - {None}
    assert sorted(rank for finding in findings for rank in finding.ranks) == list(drill.culprits)
    assert drill.cause is None or [finding.cause for finding in findings] == [drill.cause]
    assert all(finding.detected_at for finding in findings)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "rendezvous"),
    [(name, rendezvous) for name in ONE_OF_EACH_KIND for rendezvous in ("static", "c10d")]
    + [(name, "static") for name in OTHER_DRILLS],
)
def test_drill_across_nodes(cluster, name, rendezvous):
    drill = DRILLS[name]
    timeout = [f"{drill.ended_by}={TIMEOUTS[drill.ended_by]}"] if drill.ended_by else []
    cluster.run(name, *timeout, rendezvous=rendezvous, ranks=drill.world_size)
    check_drill(cluster, drill)


@pytest.mark.soak
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_drill_as_slurm_tasks(cluster, name):
    drill = DRILLS[name]
    timeouts = {"STEPWATCH_HANG_TIMEOUT": 5} if drill.ended_by == "--hang-timeout" else {}
    if drill.kind == "rendezvous_hang":
        timeouts = {"STEPWATCH_STARTUP_TIMEOUT": TIMEOUTS[drill.ended_by]}
    cluster.run_as_slurm_tasks(name, drill.world_size, **timeouts)
    check_drill(cluster, drill)
