"""Lets a test script see the events that its own process has appended, which no report shows."""

import contextlib
import enum
import struct
from pathlib import Path
from typing import NamedTuple

# As in csrc/record/ring.h and event.h.
_FIRST_SLOT = 64
_SLOT = struct.Struct("<QqqIIIiiBBBB")


class Kind(enum.IntEnum):
    STEP_REACHED = 2
    PHASE_BEGAN = 4
    PHASE_ENDED = 5
    GC_PAUSE = 6
    GC_BEGAN = 18
    POINT_REACHED = 19
    STREAM_WAIT_BEGAN = 20
    STREAM_WAIT_ENDED = 21
    LOSS = 22


class Event(NamedTuple):
    id: int
    time_ns: int
    value: int
    seq: int
    site: int
    group: int
    peer: int
    tag: int
    kind: int
    op: int
    dtype: int
    flags: int

    @property
    def loss(self):
        return struct.unpack("<f", struct.pack("<i", self.tag))[0]


def events():
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "stepwatch-ring" in str(descriptor.readlink()):
                memory = descriptor.read_bytes()
    (count,) = struct.unpack_from("<Q", memory)
    slots = _SLOT.iter_unpack(memory[_FIRST_SLOT : _FIRST_SLOT + count * _SLOT.size])
    return [Event(stamp - 1, *fields) for stamp, *fields in slots if stamp != 0]
