"""The process that runs trials. It gets settings from launch.py, and answers each with a result or a UserError."""

import faulthandler
import resource
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from rankwise.config import Config
from rankwise.core.console import show_notices
from rankwise.errors import UserError
from rankwise.model.measured import MeasuredModel
from rankwise.train.rank import importing


def _answer(config: Config) -> MeasuredModel | UserError:
    with importing():
        from rankwise.train.trial.calling import explaining
        from rankwise.train.trial.measure import measure

    try:
        with explaining("tried out the model"):
            return measure(config)
    except UserError as error:
        return UserError(str(error), cause=error.cause)


def _main(connection: Connection, stack_file: Path) -> None:
    show_notices()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with stack_file.open("w") as stack:
        faulthandler.enable(stack)  # after a crash or a hang, this shows the user's line
        while True:
            connection.send(_answer(connection.recv()))


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
