"""One rank's part of one save, on its way from a spool to a URL."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from stepwatch import _core
from stepwatch.storage.url import Url

METADATA = ".metadata"
_LABEL = "parcel.json"


@dataclass(frozen=True)
class Retention:
    keep: int = 0  # 0 keeps all
    keep_every: int = 0
    damaged: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Parcel:
    folder: Path  # in the spool
    url: Url  # the checkpoint's
    token: int
    serial: int  # 0 where the caller named the folder, which may then hold an earlier save
    step: int
    rank: int
    world_size: int
    patience: float
    retention: Retention = field(default_factory=Retention)
    failure: str = ""  # if set, there are no files, and the other ranks are told why

    def file_name(self, extension: str, rank: int | None = None) -> str:
        return _core.checkpoint_file_name(
            self.token, self.rank if rank is None else rank, extension
        )

    def write_label(self) -> None:
        """Says that the files are whole, and lets them be uploaded after the job."""
        fields = {**dataclasses.asdict(self), "url": str(self.url)}
        del fields["folder"], fields["retention"]
        (self.folder / _LABEL).write_text(json.dumps(fields))

    def remove_label(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / _LABEL).unlink()


def parcels_in(spool: Path) -> list[Parcel]:
    """The latest first."""
    parcels = []
    for label in spool.glob(f"*/{_LABEL}"):
        try:
            fields = json.loads(label.read_text())
        except (FileNotFoundError, ValueError):  # just delivered, or cut short by a kill
            continue
        parcels.append(Parcel(**{**fields, "folder": label.parent, "url": Url(fields["url"])}))
    return sorted(parcels, key=lambda parcel: parcel.token, reverse=True)


def pins_in(folder: Path) -> dict[Path, int]:
    """The loss guard's files, and the save that each pins."""
    serials = {file: _core.pinned_serial(file.name) for file in folder.glob(".*")}
    return {file: serial for file, serial in serials.items() if serial is not None}


def holds_once(pin: Path) -> bool:
    """Such a pin is spent by the next commit, so it travels with the save that left it."""
    return "unseen" in pin.name
