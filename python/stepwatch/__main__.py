"""`python -m stepwatch`."""

import sys

from stepwatch.commands import main

if __name__ == "__main__":
    sys.exit(main())
