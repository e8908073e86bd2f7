"""Sorts files into the records that single monitors wrote, by the label at each file's start."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepwatch.report import names
from stepwatch.report.gathering import Folder, FoundFile


class Writer(NamedTuple):
    """One monitor, in one attempt."""

    launch: str
    node: str
    began_at: float  # on its host's clock; 0 in a record that predates origins


@dataclass(eq=False)
class NodeRecord:
    writer: Writer
    host: str
    job: str
    world_size: int
    ranks: set[int] = field(default_factory=set)  # some of its own
    folders: set[Folder] = field(default_factory=set)
    segments: list[list[FoundFile]] = field(default_factory=list)  # oldest first, each in copies

    @property
    def began_at(self) -> float:
        return self.writer.began_at


def sort_into_records(
    labelled: Iterable[tuple[FoundFile, dict[str, Any] | None]],
) -> tuple[list[NodeRecord], list[FoundFile]]:
    """Also returns the record files that are too damaged to say whose they are."""
    copies: dict[tuple[Any, ...], list[FoundFile]] = defaultdict(list)
    labels: dict[tuple[Any, ...], dict[str, Any]] = {}
    unlabelled = []
    for file, label in labelled:
        if label is not None:
            key = (label["written_ns"], *(label[name] for name in ("host", *Writer._fields)))
            copies[key].append(file)
            labels[key] = {**label, "ranks": label["ranks"] | labels.get(key, label)["ranks"]}
        elif names.is_surely_a_record(file.name):
            unlabelled.append(file)

    records: dict[tuple[Any, ...], NodeRecord] = {}
    for key in sorted(copies):
        label, files = labels[key], copies[key]
        writer = Writer(*(label[name] for name in Writer._fields))
        owner: tuple[Any, ...] = (writer, label["host"])
        if not writer.node:  # only names tell
            writer = Writer(f"attempt {files[0].folder.number}", _node_of(files[0]), 0)
            owner = (writer, files[0].folder)
        if owner not in records:
            records[owner] = NodeRecord(writer, label["host"], label["job"], label["world_size"])
        records[owner].ranks |= label["ranks"]
        records[owner].folders.update(file.folder for file in files)
        records[owner].segments.append(files)
    return list(records.values()), _adopt(records.values(), unlabelled)


def _adopt(records: Iterable[NodeRecord], unlabelled: list[FoundFile]) -> list[FoundFile]:
    """A segment that has lost its opening digests still continues the one before it."""
    last_files = {
        (file.folder, _node_of(file)): (file, record)
        for record in records
        for file in record.segments[-1]
    }
    strays = []
    for file in sorted(unlabelled, key=lambda file: file.name):
        last = last_files.get((file.folder, _node_of(file)))
        if last is not None and last[0].name < file.name:
            last[1].segments.append([file])
        else:
            strays.append(file)
    return strays


def _node_of(file: FoundFile) -> str:
    return file.name.partition(".")[0].lower()
