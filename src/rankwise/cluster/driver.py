"""Version 0.1.0's name for `rankwise _job driver`."""

import sys

from rankwise.cli import main

if __name__ == "__main__":
    sys.exit(main(["_job", "driver", *sys.argv[1:]]))
