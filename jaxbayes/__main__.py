"""`python -m jaxbayes`."""

import sys

from jaxbayes.cli import main

if __name__ == "__main__":
    sys.exit(main())
