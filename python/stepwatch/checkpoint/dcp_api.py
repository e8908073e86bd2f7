"""`stepwatch.async_save`: dcp.async_save's arguments and keys, on our engine."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse

from stepwatch import _core, marks
from stepwatch.checkpoint.checkpointer import DEFAULT_BACKLOG, DEFAULT_TIMEOUT_SECONDS
from stepwatch.checkpoint.peers import peers_of
from stepwatch.checkpoint.remote.outbox import outbox_for
from stepwatch.checkpoint.remote.parcel import Parcel
from stepwatch.checkpoint.saving import Saved, Saver, Shipment
from stepwatch.checkpoint.sources import read_dcp_metadata
from stepwatch.storage.location import Location, Url, parse_location
from stepwatch.storage.mounts import warn_if_it_vanishes

_saver = Saver(DEFAULT_TIMEOUT_SECONDS, portable=False)


class _Metadata(dcp.Metadata):  # type: ignore[misc]
    """Read when it is first used: few callers do, and for many tensors it takes long."""

    def __init__(self, folder: Location) -> None:
        self._read = functools.cache(lambda: read_dcp_metadata(folder))

    def __getattribute__(self, name: str) -> Any:
        is_field = name in dcp.Metadata.__dataclass_fields__
        return getattr(self._read(), name) if is_field else super().__getattribute__(name)


class _Upload(Future[Any]):
    """Asking for its outcome counts as having been told of a failure."""

    saved: Saved

    def settle(self, saved: Saved) -> None:
        self.saved = saved
        if saved.error is None:
            self.set_result(_Metadata(saved.path))
        else:
            self.set_exception(_core.CheckpointError(saved.error))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            self.saved.await_end()  # which raises if an upload stands still
        with marks.SAVING:
            error = super().exception(timeout)
        self.saved.settle()
        return error

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | Url | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Any:
    """Use in place of `dcp.async_save`. The state is captured before it returns.

    `async_checkpointer_type` and `use_collectives` change nothing: the engine has its own threads,
    and runs no collective. A planner, writer or stager that would alter the result raises.
    """
    if planner is not None and not (
        type(planner) is dcp.DefaultSavePlanner and planner.flatten_state_dict
    ):
        _refuse("planner", planner)
    if async_stager is not None and type(async_stager) is not DefaultStager:
        _refuse("async_stager", async_stager)
    if storage_writer is not None:
        if (
            type(storage_writer) is not dcp.FileSystemWriter
            or storage_writer.transforms.extensions
            or storage_writer.serialization_format.name != "TORCH_SAVE"
        ):
            _refuse("storage_writer", storage_writer)
        checkpoint_id = checkpoint_id or storage_writer.path
    if checkpoint_id is None:
        raise ValueError("give checkpoint_id, the folder to save to")
    folder = parse_location(checkpoint_id)
    if storage_writer and not storage_writer.overwrite and (folder / ".metadata").exists():
        raise FileExistsError(f"{folder} holds a checkpoint, and the writer has overwrite=False")

    upload = _Upload()
    upload.set_running_or_notify_cancel()
    with marks.SAVING:
        peers = peers_of(process_group, no_dist)
        token = peers.new_token(DEFAULT_TIMEOUT_SECONDS)
        step = _core.last_step() if marks.state.recording else -1
        shipment = None
        if isinstance(folder, Url):
            outbox = outbox_for(folder.top, peers)
            url, folder = folder, outbox.spool / f"{token:016x}"
            parcel = Parcel(
                folder, url, token, 0, step, peers.rank, peers.size, DEFAULT_TIMEOUT_SECONDS
            )
            shipment = Shipment(outbox, parcel, DEFAULT_BACKLOG)
        elif peers.rank == 0 and _saver.latest is None:
            warn_if_it_vanishes(folder, "the checkpoints")
        to = _core.Destination(
            folder=folder,
            is_root=False,
            is_spool=shipment is not None,
            token=token,
            serial=0,
            step=step,
            rank=peers.rank,
            world_size=peers.size,
        )
        upload.saved = _saver.save(state_dict, to, peers, upload.settle, shipment)
    if async_stager is None or not async_stager._config.use_async_staging:
        return upload
    staged: Future[None] = Future()
    staged.set_result(None)
    return AsyncSaveResponse(staging_completion=staged, upload_completion=upload)


def _refuse(name: str, value: object) -> None:
    raise NotImplementedError(
        f"stepwatch.async_save cannot honour this {name} ({type(value).__name__}): it writes DCP's "
        "default layout to a folder. Leave the argument out, or use dcp.async_save."
    )
