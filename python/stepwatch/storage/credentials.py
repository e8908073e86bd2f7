"""Keeps credentials out of URLs, and out of what drivers say."""

import os
import re
from urllib.parse import quote

_HIDDEN = "[hidden]"
_SHORTEST_SECRET = 6  # hiding "1" or "true" would garble the text
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSW|CREDENTIAL|CONNECTION_STRING|(\b|_)(KEY|SAS)(\b|_)")
# In these, what comes before an @ is a container's or a user's name.
_NAMES_BEFORE_HOST = {"abfs", "abfss", "az", "ftp", "hdfs", "oci", "sftp", "smb", "ssh", "webhdfs"}
_SECRET_TEXTS = (
    re.compile(r"(?<=://)[^\s/@]*:[^\s@]*(?=@)"),
    re.compile(r"(?<=\?)[\w.%-]+=[^\s'\"<>]*"),
    re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    re.compile(r"(?<=Bearer )\S+"),
)
_LABELLED_SECRET = re.compile(
    r"((?:credential|signature(?:provided)?|token|password|secret|(?:access|account|secret)_?key"
    r"(?:_?id)?)['\"]?(?:=|>|: ?['\"])['\"]?)[^\s,;&'\"<]+",
    re.IGNORECASE,
)


def embeds_credentials(protocol: str, rest: str) -> bool:
    """Of `protocol://rest`. A query can only be a signature, since a folder takes none."""
    host = rest.partition("/")[0]
    if "?" in rest:
        return True
    if "@" in host:
        return ":" in host.rpartition("@")[0] or protocol not in _NAMES_BEFORE_HOST
    # A secret key may hold a slash.
    return "@" in rest and ":" in host and not host.rpartition(":")[2].isdecimal()


def scrub(text: str) -> str:
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper()))
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, _HIDDEN).replace(quote(os.fsencode(value), ""), _HIDDEN)
    for pattern in _SECRET_TEXTS:
        text = pattern.sub(_HIDDEN, text)
    return _LABELLED_SECRET.sub(rf"\1{_HIDDEN}", text)
