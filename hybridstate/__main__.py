"""`python -m hybridstate`."""

import sys

from hybridstate.cli import main

if __name__ == "__main__":
    sys.exit(main())
