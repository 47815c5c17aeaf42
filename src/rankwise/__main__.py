"""The start of the program."""

import signal
import sys


def run() -> int:
    """Run the command line. Ctrl-C gives no traceback, even during the imports or the message about a first Ctrl-C."""
    try:
        from rankwise.cli import main

        return main()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(run())
