"""`python -m jinfinity`, the same as the `jinfinity` command."""

import sys

from jinfinity.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
