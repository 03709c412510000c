"""`python -m attention_dispatch`."""

import sys

from attention_dispatch.cli import main

if __name__ == "__main__":
    sys.exit(main())
