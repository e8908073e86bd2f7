"""What the names of files and folders suggest, once people have copied them about."""

import re

RECORD_MAGIC = b"STEPWTCH"  # tells a record file whose name does not

_RECORD = re.compile(r"\.swr($|[^a-z])", re.IGNORECASE)
_ARCHIVE = re.compile(
    r"(?<!\.pth)"  # a common name for torch.save's files
    r"\.(zip|t[gbx]z|tbz2|tzst|tar|(tar|swr).*\.(gz|bz2|xz|zstd?))"
    r"(\.[0-9]+|~| \(.*\))?$",  # as a second download is named
    re.IGNORECASE,
)
_ATTEMPT = re.compile(r"attempt-([0-9]{1,9})", re.IGNORECASE)


def is_litter(name: str) -> bool:
    """macOS keeps a file's attributes in one of the same name behind this prefix."""
    return name.startswith("._")


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def may_be_a_record(name: str) -> bool:
    """Also `x.swr.1` and `x.swr (copy)`, but then `x.swr.md5` too."""
    return bool(_RECORD.search(name))


def is_surely_a_record(name: str) -> bool:
    return name.lower().endswith(".swr") and not name.startswith(".")


def is_an_uploads_tail(name: str) -> bool:
    """`on_disk` joins those that it sees to their segments, and it does not look into archives."""
    return name.lower().endswith(".swr.tail")


def attempt_number(folder_name: str) -> int | None:
    match = _ATTEMPT.fullmatch(folder_name)
    return int(match[1]) if match else None
