"""Version 0.1.0's name for `rankwise _job rank`."""

import sys

from rankwise.cli import main

if __name__ == "__main__":
    sys.exit(main(["_job", "rank", *sys.argv[1:]]))
