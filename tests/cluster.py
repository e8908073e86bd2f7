"""A job of several nodes on one machine. Each has a folder, a record and a host name of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid

from jobs import STEPWATCH, TESTS, Job, free_port, wait_until

import stepwatch

SCRIPT = TESTS / "scripts" / "on_nodes.py"


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    """A namespace for each node, joined by a bridge in one more. Raises without the privilege."""

    def __init__(self, count, cleanup):
        prefix = f"stepwatch-{uuid.uuid4().hex[:8]}"
        self._switch = f"{prefix}-switch"
        self._names = [f"{prefix}-{index}" for index in range(count)]
        for name in (self._switch, *self._names):
            _ip("netns", "add", name)
            cleanup.callback(_ip, "netns", "delete", name)
        _ip("-n", self._switch, "link", "add", "hub", "up", "type", "bridge")
        for index, name in enumerate(self._names):
            peer = ("type", "veth", "peer", "name", "eth0", "netns", name)
            _ip("-n", self._switch, "link", "add", f"port{index}", "master", "hub", "up", *peer)
            _ip("-n", name, "address", "add", f"{self.address(index)}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", name, "link", "set", link, "up")
        subprocess.run([*self.prefix(0), "true"], check=True, capture_output=True)

    @staticmethod
    def address(index):
        return f"192.0.2.{index + 1}"

    def prefix(self, index):
        """Its monotonic clock is minutes from the others', too."""
        clock = ("unshare", "--time", "--fork", f"--monotonic={420 * index}")
        return ("ip", "netns", "exec", self._names[index], *clock)

    def cut(self, index):
        """Packets vanish, and neither end sees its link go down."""
        _ip("-n", self._switch, "link", "set", f"port{index}", "nomaster")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        self.network = None
        self._cleanup = contextlib.ExitStack()
        self._port = free_port()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        self._cleanup.close()

    def separate_networks(self):
        """Returns whether that is allowed here."""
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            self.network = Network(3, self._cleanup)
        return self.network is not None

    def run(self, fault, *options, rendezvous="static", ranks=3, nodes=3):
        """Through `stepwatch run`, on fewer nodes if there are too few ranks."""
        count = min(ranks, nodes)
        for index in range(count):
            if rendezvous == "static":
                meeting = (f"--node-rank={index}", f"--master-addr={self._address(0)}")
                meeting += (f"--master-port={self._port}",)
            else:
                meeting = ("--rdzv-backend=c10d", f"--rdzv-conf=is_host={int(index == 0)}")
                meeting += (f"--rdzv-endpoint={self._address(0)}:{self._port}",)
                meeting += (f"--local-addr={self._address(index)}",)
            shape = (f"--nnodes={count}", f"--nproc-per-node={len(range(index, ranks, count))}")
            launch = ("run", "--dir=record", "--warn-after=1.5", *shape, *meeting, *options)
            self._start(*STEPWATCH, *launch, SCRIPT, fault, self.folder)

    def run_as_slurm_tasks(self, fault, ranks=3, **variables):
        for rank in range(ranks):
            place = {"SLURM_PROCID": rank, "SLURM_NTASKS": ranks, "SLURM_NNODES": ranks}
            options = {"STEPWATCH_DIR": "record", "STEPWATCH_WARN_AFTER": 1.5, **variables}
            address = f"{self._address(0)}:{self._port}"
            self._start(sys.executable, SCRIPT, fault, self.folder, address, **place, **options)

    def _address(self, index):
        return self.network.address(index) if self.network else "127.0.0.1"

    def _start(self, *command, **variables):
        index = len(self.nodes)
        (self.folder / f"n{index}").mkdir()
        self.nodes.append(Job(self.folder / f"n{index}"))
        self.nodes[index].start(
            *(self.network.prefix(index) if self.network else ()),
            *command,
            GLOO_SOCKET_IFNAME="eth0" if self.network else "lo",
            SLURMD_NODENAME=f"n{index}",
            SLURM_JOB_ID=77,
            **variables,
        )

    def wait_for_output(self, text, times=1):
        """Returns the node that said it."""

        def speaker():
            running = any(node.live_pids() for node in self.nodes)
            found = next((node for node in self.nodes if node.output.count(text) >= times), None)
            assert running or found, self.output
            return found

        return wait_until(speaker, repr(text))

    def begin(self):
        """Lets the ranks train, once the monitors have met. Returns the judging node."""
        judge = self.wait_for_output("nodes are in contact")
        (self.folder / "go").touch()
        return judge

    def wait_for_steps(self, count):
        log = self.folder / "steps-0"
        wait_until(lambda: len(log.read_text().splitlines()) >= count, f"{count} steps")

    def wait_until_recorded(self, node, kind):
        wait_until(lambda: kind in [finding.kind for finding in self.read([node]).findings], kind)

    def power_off(self, node):
        """All at once, so that no process sees another die."""
        for pid in node.live_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        node.kill()

    def wait(self):
        return [status for node in self.nodes for status in node.wait()]

    def read(self, nodes=None, attempt=None):
        """The report from these nodes' files; by default, all."""
        return stepwatch.read([node.record for node in nodes or self.nodes], attempt)

    @property
    def output(self):
        return "\n".join(f"==== {node.folder.name}\n{node.output}" for node in self.nodes)
