"""Text for the terminal."""

import contextlib
import sys


def printable(text: str) -> str:
    """Spell out control characters, so that a job's own text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Print one line on standard error, which may have been closed with the launcher."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"stepwatch: {printable(message)}\n")
        sys.stderr.flush()
