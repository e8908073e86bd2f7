"""Run by every `import torch`, so it stays outside the package and does nothing unless asked."""

import os
import sys


def activate() -> None:
    """Record this job if STEPWATCH_DIR is set. An error here would make `import torch` fail."""
    if not os.environ.get("STEPWATCH_DIR"):
        return
    try:
        from stepwatch import options, rank

        rank.arm(options.Options.resolve({}))
    except Exception as error:
        print(f"stepwatch: NOT RECORDING, and training goes on: {error}", file=sys.stderr)
