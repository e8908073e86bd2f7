"""Where a record or checkpoints go."""

import importlib.util
import os
import re
from pathlib import Path

from stepwatch.storage.credentials import embeds_credentials
from stepwatch.storage.url import Url

__all__ = ["Location", "Url", "parse_location"]

Location = Path | Url


def parse_location(value: str | os.PathLike[str] | Url) -> Location:
    """It touches no storage. No error quotes a URL, which may hold a secret."""
    if isinstance(value, Url):
        return value
    text = os.fspath(value)
    if collapsed := re.match(r"([a-z][a-z0-9]+):/(?!/)", text):
        raise ValueError(
            f"a URL begins with {collapsed[1]}://, and this has one slash. pathlib drops the "
            "other, so give the URL as a string"
        )
    protocol, separator, rest = text.partition("://")
    protocol = protocol.lower()
    if not separator or protocol in ("file", "local"):
        return Path(rest or text).expanduser().absolute()
    if not re.fullmatch(r"[a-z][a-z0-9+._-]*", protocol) or "://" in rest:
        raise ValueError("give one plain URL, such as s3://bucket/run; chained ones are not taken")
    if embeds_credentials(protocol, rest):
        raise ValueError(
            f"this {protocol}:// URL holds a credential or a query, which would end up in logs. "
            "Leave it out, and give credentials in the driver's variables or files, such as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if protocol == "memory":
        raise ValueError("memory:// ends with its process; give a folder or an object store's URL")
    if not rest.strip("/"):
        raise ValueError(f"{protocol}:// names no place; try {protocol}://bucket/run")
    _check_driver(protocol)
    return Url(f"{protocol}://{rest.rstrip('/')}")


def _check_driver(protocol: str) -> None:
    """Without importing it, which takes a second that most ranks need not spend."""
    from fsspec.registry import known_implementations, registry

    if protocol in registry:
        return
    if protocol not in known_implementations:
        raise ValueError(
            f"fsspec has no driver for {protocol}://; check the spelling, or install one"
        )
    package = re.split(r"[.:]", known_implementations[protocol]["class"])[0]
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"{protocol}:// needs the package {package}: pip install {package}")
