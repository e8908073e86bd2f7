"""The two kinds of checkpoint that can be read: ours, verified, and stock DCP's."""

import pickle
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import torch

from stepwatch import _core
from stepwatch._core import CheckpointError
from stepwatch.checkpoint import host, sharing
from stepwatch.checkpoint.peers import Peers
from stepwatch.checkpoint.tree import key_of
from stepwatch.messages import say
from stepwatch.storage.location import Location, Url

_BATCH_BYTES = 256 << 20
_PROGRESS_SECONDS = 10


class Stored(NamedTuple):
    path: str
    dtype: str | None  # None for a value that is not a tensor
    itemsize: int
    shape: tuple[int, ...]
    shared: bool  # between ranks, as a DTensor or by DDP
    differs: bool  # between the ranks that saved it
    usable: bool  # else it differs, and none of its values is this rank's
    held: bool  # this rank saved it, or every rank did
    number: int


Target = tuple[Stored, Any]
_Piece = tuple[Stored, Any, tuple[int, ...]]  # with its offsets


class Verified:
    def __init__(
        self, folder: Location, reader: _core.Reader, peers: Peers, patience: float
    ) -> None:
        self._reader = reader
        self._reader.check_files(peers.rank, peers.size)
        self.step = self._reader.step
        self.world_size = self._reader.world_size
        rows = self._reader.choose(peers.rank, peers.size)
        self.stored = {key_of(row[0]): Stored(*row) for row in rows}
        self._folder = folder
        self._peers = peers
        self._patience = patience
        self._began = self._reported = time.monotonic()
        self._total_bytes = 0

    def values(self, wanted: list[Stored]) -> list[Any]:
        sizes = [stored.shape[0] for stored in wanted]
        data = bytearray(sum(sizes) + 1)
        parts = torch.frombuffer(data, dtype=torch.uint8).split([*sizes, 1])
        self._read([_request(*pair, None) for pair in zip(wanted, parts, strict=False)])
        values = []
        for stored, part in zip(wanted, parts, strict=False):
            start = part.storage_offset()
            try:
                values.append(pickle.loads(memoryview(data)[start : start + len(part)]))
            except Exception as error:
                raise CheckpointError(
                    f"{key_of(stored.path)} cannot be unpickled ({error!r}); make its class "
                    "importable, or list it in skip="
                ) from error
        return values

    def tensors(self, targets: list[Target]) -> None:
        direct = []
        indirect: list[_Piece] = []
        for stored, whole in targets:
            tensor, offsets = sharing.local_part(whole)
            self._total_bytes += tensor.numel() * stored.itemsize
            if (
                tensor.is_cpu
                and tensor.dtype is getattr(torch, str(stored.dtype))
                and sharing.is_plain(tensor)
                and not (tensor.is_conj() or tensor.is_neg())
            ):
                direct.append(_request(stored, tensor, offsets))
            else:
                indirect += _pieces(stored, tensor.detach(), offsets or (0,) * tensor.dim())
        self._read(direct)
        if indirect:
            self._read_through_buffer(indirect)

    def _read_through_buffer(self, pieces: list[_Piece]) -> None:
        """For another device or type, which torch's copy_ takes care of."""
        sizes = [-(-tensor.numel() * stored.itemsize // 64) * 64 for stored, tensor, _ in pieces]
        buffer = torch.empty(min(sum(sizes), _BATCH_BYTES), dtype=torch.uint8, device="cpu")
        used, requests, copies = 0, [], []
        for index, (stored, tensor, offsets) in enumerate(pieces):
            staged = buffer[used : used + sizes[index]].view(getattr(torch, str(stored.dtype)))
            staged = staged[: tensor.numel()].view(tensor.shape)
            requests.append(_request(stored, staged, offsets))
            copies.append((tensor, staged))
            used += sizes[index]
            if index + 1 == len(pieces) or used + sizes[index + 1] > len(buffer):
                self._read(requests)
                for destination, source in copies:
                    destination.copy_(source)
                used, requests, copies = 0, [], []

    def _read(self, requests: list[Any]) -> None:
        reading = _in_background(lambda: self._reader.read(requests, host.threads()))
        read, moved = self._reader.bytes_read, time.monotonic()
        try:
            while True:
                done = futures.wait([reading], timeout=1).done
                if self._reader.bytes_read != read:
                    read, moved = self._reader.bytes_read, time.monotonic()
                    self._peers.pulse()
                self._show_progress()
                if done:
                    return reading.result()
                if time.monotonic() - moved > self._patience:
                    raise CheckpointError("no byte was read for too long; check the storage")
        except BaseException:
            # A read that is stuck in the kernel copies nothing if it ever returns.
            self._reader.cancel()
            futures.wait([reading], timeout=2)
            raise

    def _show_progress(self) -> None:
        now = time.monotonic()
        if self._peers.rank == 0 and now - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            read = self._reader.bytes_read
            say(
                f"loading {self._folder}: rank 0 has read {read / 1e9:.1f} of "
                f"{max(read, self._total_bytes) / 1e9:.1f} GB, at "
                f"{read / 1e6 / (now - self._began):.0f} MB/s"
            )


def _in_background(work: Callable[[], None]) -> "futures.Future[None]":
    """So that the caller can show progress and take Ctrl-C."""
    future: futures.Future[None] = futures.Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="stepwatch-load", daemon=True).start()
    return future


def _request(stored: Stored, tensor: Any, offsets: tuple[int, ...] | None) -> tuple[Any, ...]:
    return stored.number, tensor.data_ptr(), tensor.shape, tensor.stride(), offsets


def _pieces(stored: Stored, tensor: Any, offsets: tuple[int, ...]) -> Iterator[_Piece]:
    if tensor.numel() * stored.itemsize <= _BATCH_BYTES:
        if tensor.numel() > 0:
            yield stored, tensor, offsets
        return
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    start = offsets[dim]
    for half in tensor.chunk(2, dim):
        yield from _pieces(stored, half, (*offsets[:dim], start, *offsets[dim + 1 :]))
        start += half.shape[dim]


def read_dcp_metadata(folder: Location) -> Any:
    from torch.distributed.checkpoint import FileSystemReader  # slow to import

    if isinstance(folder, Url):
        return pickle.loads((folder / ".metadata").read_bytes())
    return FileSystemReader(folder).read_metadata()


class Stock:
    """Through DCP's own reader, on each rank alone."""

    step = -1
    world_size = 0

    def __init__(self, folder: Location, peers: Peers) -> None:
        from torch.distributed import checkpoint as dcp  # slow to import

        self._dcp = dcp
        self._peers = peers
        self._folder = folder
        try:
            metadata = read_dcp_metadata(folder)
        except Exception as error:
            raise _core.DamagedCheckpoint(f".metadata cannot be read ({error!r})") from error
        self.stored = {}
        for key, entry in metadata.state_dict_metadata.items():
            steps = (metadata.planner_data or {}).get(key, (key,))
            path = "".join(f"\0{'s' if isinstance(step, str) else 'i'}{step}" for step in steps)
            # DCP writes every key as text, and an optimizer ignores state under "0".
            path = re.sub(r"\0sstate\0s(?=\d+\0)", "\0sstate\0n", path)
            stored = Stored(path, None, 1, (), False, False, True, True, 0)
            if isinstance(entry, dcp.TensorStorageMetadata):
                dtype = str(entry.properties.dtype).removeprefix("torch.")
                shared = len(entry.chunks) > 1
                stored = stored._replace(dtype=dtype, shape=tuple(entry.size), shared=shared)
            self.stored[key] = stored

    def values(self, wanted: list[Stored]) -> list[Any]:
        return list(self._load({key_of(stored.path): None for stored in wanted}).values())

    def tensors(self, targets: list[Target]) -> None:
        done = threading.Event()

        def pulse() -> None:  # DCP does not say how far it has got
            while not done.wait(1):
                self._peers.pulse()

        _in_background(pulse)
        try:
            self._load({key_of(stored.path): tensor for stored, tensor in targets})
        finally:
            done.set()

    def _load(self, flat: dict[str, Any]) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                if flat:
                    self._dcp.load(flat, checkpoint_id=str(self._folder), no_dist=True)
            except self._dcp.CheckpointException as error:  # not an Exception
                raise CheckpointError(str(error)) from None
        return flat
