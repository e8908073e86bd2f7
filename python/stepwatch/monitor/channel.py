"""JSON messages and file descriptors between the monitor and its clients, on one host.

The socket is abstract, so it leaves no file behind. Such a socket has no permissions, so both
sides check that the other is the same user.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_LARGEST_MESSAGE = 1 << 16
_MOST_DESCRIPTORS = 2
_CREDENTIALS = struct.Struct("iII")


def listen(name: str) -> socket.socket:
    """Only one process can succeed, which elects the one that starts the monitor."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(_address(name))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: str, timeout_seconds: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(timeout_seconds)
        connection.connect(_address(name))
        peer_pid(connection)
    except OSError:
        connection.close()
        raise
    return connection


def peer_pid(connection: socket.socket) -> int:
    """Raises PermissionError if the peer is another user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    if uid != os.geteuid():
        raise PermissionError(f"user {uid} holds the monitor's socket")
    return int(pid)


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
    ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
    # The script may have made SIGPIPE fatal again.
    connection.sendmsg([json.dumps(message).encode()], ancillary, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    """Raises ConnectionError once the peer is gone."""
    data, descriptors, _, _ = socket.recv_fds(connection, _LARGEST_MESSAGE, _MOST_DESCRIPTORS)
    if not data:
        raise ConnectionResetError("the monitor is gone")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return json.loads(data), descriptors


def _address(name: str) -> str:
    return f"\0stepwatch-{name}"
