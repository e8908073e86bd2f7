"""A real S3-compatible server on loopback, which a test can stop."""

import contextlib
import importlib
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
from jobs import wait_until

from stepwatch.storage import url
from stepwatch.storage.location import parse_location

KEY_ID = "AKIAMADEUPFORTESTS00"
SECRET = "made/up+secret/for-the-tests"
BUCKET = "tests"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class ObjectStore:
    """SeaweedFS. Its S3 side is a process of its own, since that one starts again in a moment."""

    def __init__(self, weed, folder):
        self._weed, self._folder = weed, folder
        self._storage = self._gateway = None
        *self._inner_ports, self._port, self._gateway_grpc = _free_ports(8)
        # With these, no client looks for a cloud, a metadata service or the developer's own keys.
        self.variables = {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that a short outage reaches stepwatch's own retries
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def launch(self):
        import s3fs

        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self._storage = self._run(
            "server",
            "-ip=127.0.0.1",
            "-dir=.",
            "-filer",
            "-filer.localSocket=filer.sock",
            "-master.telemetry=false",
            "-master.raftHashicorp",
            "-master.electionTimeout=200ms",
            "-master.heartbeatInterval=100ms",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=64",
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in zip(names, self._inner_ports, strict=True)),
        )
        self._await_port(self._storage, self._inner_ports[-1])
        self.start()
        client = s3fs.S3FileSystem(
            key=KEY_ID,
            secret=SECRET,
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            skip_instance_cache=True,
        )
        client.mkdir(BUCKET)
        client.pipe_file(f"{BUCKET}/ready", b"ready")

    def start(self):
        """Does nothing if it is running."""
        self._signal(signal.SIGCONT)
        if self._gateway is None:
            self._gateway = self._run(
                "s3",
                "-filer=127.0.0.1:{}.{}".format(*self._inner_ports[-2:]),
                "-config=s3.json",
                "-localSocket=s3.sock",
                f"-port={self._port}",
                f"-port.grpc={self._gateway_grpc}",
                "-port.iceberg=0",
            )
            self._await_port(self._gateway, self._port)

    def stop(self):
        """Connections are refused."""
        if self._gateway is not None:
            self._gateway.kill()
            self._gateway.wait()
            self._gateway = None

    def freeze(self):
        """Requests get no answer."""
        self._signal(signal.SIGSTOP)

    def close(self):
        self.stop()
        if self._storage is not None:
            self._storage.kill()
            self._storage.wait()
        for port in self._inner_ports:  # no option moves these
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()

    @contextlib.contextmanager
    def slow_link(self, bytes_per_second):
        """Yields the variables of a client whose uploads are this slow."""

        def relay(source, sink, rate):
            with contextlib.suppress(OSError), source:
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                    time.sleep(len(data) / rate)
                sink.shutdown(socket.SHUT_WR)

        def accept_all():
            with contextlib.suppress(OSError):
                while True:
                    client = listener.accept()[0]
                    server = socket.create_connection(("127.0.0.1", self._port))
                    for ends in ((client, server, bytes_per_second), (server, client, math.inf)):
                        threading.Thread(target=relay, args=ends, daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            threading.Thread(target=accept_all, daemon=True).start()
            endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield {"AWS_ENDPOINT_URL": endpoint, "FSSPEC_S3_ENDPOINT_URL": endpoint}
            listener.shutdown(socket.SHUT_RDWR)

    def new_url(self):
        return parse_location(f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}")

    def _signal(self, number):
        for process in filter(None, [self._storage, self._gateway]):
            process.send_signal(number)

    def _run(self, command, *options):
        with (self._folder / "server.log").open("a") as log:
            return subprocess.Popen(
                [self._weed, command, "-ip.bind=127.0.0.1", *options],
                cwd=self._folder,
                env={"HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )

    def _await_port(self, process, port):
        def listens():
            assert process.poll() is None, (self._folder / "server.log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens, "the object store")


@contextlib.contextmanager
def running_store(folder):
    """This process and its children use it, and no other store, until the block ends."""
    weed = shutil.which("weed") or shutil.which("weed", path=Path(sys.executable).parent)
    if weed is None:
        pytest.skip("SeaweedFS's `weed` is missing; `make environment` installs it with micromamba")
    store = ObjectStore(weed, folder)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(store):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in store.variables.items():
            patch.setenv(name, value)
        # fsspec may have read the developer's settings already.
        patch.setitem(
            importlib.import_module("fsspec.config").conf,
            "s3",
            {"endpoint_url": store.variables["AWS_ENDPOINT_URL"]},
        )
        url._file_system.cache_clear()
        store.launch()
        yield store
