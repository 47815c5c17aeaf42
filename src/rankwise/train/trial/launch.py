"""Running the trial in a process of its own, so that the caller imports neither torch nor the user's code."""

import pickle
import subprocess
import sys

from rankwise.config import Config
from rankwise.core import processes
from rankwise.errors import UserError
from rankwise.model.measured import MeasuredModel


def try_out(config: Config) -> MeasuredModel:
    """Build the run's model and measure it. Raise UserError for a mistake in it."""
    command = processes.python("rankwise.train.trial.launch")
    done = subprocess.run(command, input=pickle.dumps(config), stdout=subprocess.PIPE, check=True)
    result = pickle.loads(done.stdout)
    if isinstance(result, UserError):
        raise result
    return result


def _main() -> None:
    from rankwise.train.trial.measure import measure

    output = sys.stdout.buffer
    sys.stdout = sys.stderr
    result: MeasuredModel | UserError
    try:
        result = measure(pickle.load(sys.stdin.buffer))
    except UserError as error:
        result = error
    pickle.dump(result, output)


if __name__ == "__main__":
    _main()
