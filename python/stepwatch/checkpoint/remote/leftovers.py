"""Parcels that their job did not live to upload."""

import contextlib
import functools
import os
import shlex
import shutil
import sys
from pathlib import Path

from stepwatch.checkpoint.remote.delivery import Delivery
from stepwatch.checkpoint.remote.parcel import METADATA, Parcel, parcels_in, pins_in
from stepwatch.messages import say
from stepwatch.storage.spool import lock, other_spools


def leave(spool: Path) -> None:
    """Removes the spool, or says what stays in it."""
    parcels = parcels_in(spool)
    if not parcels:
        shutil.rmtree(spool, ignore_errors=True)
        return
    for folder in set(spool.glob("*/")) - {parcel.folder for parcel in parcels}:
        shutil.rmtree(folder, ignore_errors=True)  # half written
    command = shlex.join([sys.executable, "-m", "stepwatch.checkpoint.remote", str(spool)])
    say(
        f"rank {parcels[0].rank}'s part of {', '.join(str(parcel.url) for parcel in parcels)} is "
        f"NOT COMMITTED, and stays in {spool}. To upload it, run on this node: {command}"
    )


@functools.cache
def sweep(spool: Path) -> None:
    """Once a later save is committed. Else each restart would leave more on the disk."""
    with contextlib.suppress(OSError):
        for other in other_spools(spool):
            with contextlib.suppress(OSError):  # its job is alive
                # An empty one may be so new that it is not locked yet.
                if any(other.glob("step-*")):
                    os.close(lock(other))
                    if all(parcel.serial for parcel in parcels_in(other)):
                        shutil.rmtree(other)


def upload(spool: Path) -> None:
    """Waits for no other rank: whoever brings a save's last part commits it. Nothing is pruned."""
    parcels = parcels_in(spool)
    if not parcels:
        raise FileNotFoundError(f"{spool} holds no part of a checkpoint")
    try:
        os.close(lock(spool))
    except BlockingIOError:
        raise OSError(f"{spool} belongs to a job that is still running") from None
    for pin in pins_in(spool):
        (parcels[0].url.parent / pin.name).write_bytes(b"")
    for parcel in parcels:
        _upload(parcel)
    leave(spool)


def _upload(parcel: Parcel) -> None:
    files = parcel.url.entries()
    if METADATA not in files:
        delivery = Delivery(parcel)
        delivery.send_data(lambda count: None)
        delivery.send_manifest()
        if missing := delivery.missing_ranks(files := parcel.url.entries()):
            say(f"{parcel.url} still lacks {len(missing)} parts, the first of rank {missing[0]}")
        else:
            delivery.commit(files)
            delivery.tidy()
            say(f"committed {parcel.url}")
    elif not parcel.serial:
        say(f"{parcel.url} holds a checkpoint, which may be a later one; move it away first")
        return
    shutil.rmtree(parcel.folder)
