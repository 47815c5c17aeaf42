"""Running trials in a process of their own, so that the caller imports neither torch nor the user's code."""

import hashlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from rankwise import __version__
from rankwise.config import Config
from rankwise.core import files, processes
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.model.measured import MeasuredModel, TrialResult, read_trial
from rankwise.model.parent import start_from
from rankwise.own_code.kept import RunCode, name_in, point_at_copy
from rankwise.train.trial import places
from rankwise.train.trial.calling import GUARD_ADVICE
from rankwise.train.trial.places import Place

SECONDS_VARIABLE = "RANKWISE_TRIAL_SECONDS"
DEFAULT_SECONDS = 300
MAX_THREADS = 4  # a login node is shared
POLL_SECONDS = 0.2
DYING_SECONDS = 5
SHOWN_OUTPUT_BYTES = 2**16
# The settings that can change the result, besides the code. The seed and the learning rates cannot.
DECIDING_KEYS = ("model.", "lora.", "optim.args.", "optim.z_loss", "data.seq_len", "train.device", "train.precision")
PATH_KEYS = ("model.code", "model.hf_config")


class Trials:
    """Tries out runs. Those with the same model, loss and optimizer share a result, and all share one process."""

    def __init__(self) -> None:
        self._results: dict[str, MeasuredModel] = {}
        self._warned: set[str] = set()
        self._process: _TrialProcess | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def try_out(
        self, config: Config, code: RunCode, stored: Path | None = None, weights: str | None = None
    ) -> TrialResult:
        """Return the result in the file `stored` if it still holds, or else a new one. Raise UserError for a mistake.

        `weights` is the folder or the run that the model starts from. A new trial checks that they fit the model.
        """
        key = _make_key(config, code)
        earlier = read_trial(stored) if stored else None
        if earlier and earlier.key == key and earlier.model.has_run:
            self._results.setdefault(key, earlier.model)
        if key not in self._results:
            self._results[key] = self._measure(start_from(config, weights), code)
            self._warn(self._results[key])
        return TrialResult(key, self._results[key])

    def _measure(self, config: Config, code: RunCode) -> MeasuredModel:
        """Try a copy of the code, as the run would keep it. The messages name the user's own files."""
        if self._process is None:
            log.info("Trying out the model with a small step.")
            self._process = _TrialProcess(self._cleanup)
        folder = self._process.folder / _digest(_describe_code(code))
        code.write(folder)

        def restore_paths(text: str) -> str:
            return code.restore_paths(text, config, folder)

        try:
            model = self._process.ask(point_at_copy(config, code.describe(), folder))
        except UserError as error:
            raise UserError(restore_paths(str(error)), cause=error.cause) from None
        return _change_texts(model, restore_paths)

    def _warn(self, model: MeasuredModel) -> None:
        for warning in model.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning(warning)


def try_out(config: Config, code: RunCode, stored: Path | None = None, weights: str | None = None) -> TrialResult:
    """Try out one run, as `Trials.try_out` does."""
    with Trials() as trials:
        return trials.try_out(config, code, stored, weights)


class _TrialProcess:
    """The process in worker.py. What it prints goes to a file, and only --verbose shows it."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._seconds = _read_time_limit()
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-trial-"))).resolve()
        self._output = self.folder / "output.txt"
        self._stack = self.folder / "stack.txt"
        self._connection, theirs = Pipe()
        cleanup.enter_context(self._connection)
        environment = {"OMP_NUM_THREADS": str(min(MAX_THREADS, processes.cpu_threads(1)))} | dict(os.environ)
        with theirs, self._output.open("wb") as output:
            self._process = processes.start(
                processes.python("rankwise.train.trial.worker", theirs.fileno(), self._stack),
                environment | {"PYTHONUNBUFFERED": "1"},
                end_with_parent=True,
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=output,
            )
        cleanup.callback(self._end)

    def ask(self, config: Config) -> MeasuredModel:
        """Have the process measure a model."""
        deadline = time.monotonic() + self._seconds
        try:
            self._connection.send(config)
            while not self._connection.poll(POLL_SECONDS):
                if self._process.poll() is not None:  # a process that it has started keeps the connection open
                    raise EOFError
                if time.monotonic() > deadline:
                    raise self._explain_hang()
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._explain_death() from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _explain_hang(self) -> UserError:
        self._process.send_signal(signal.SIGABRT)  # it then writes its stack
        with ignore(subprocess.TimeoutExpired):
            self._process.wait(DYING_SECONDS)
        problem = f"A small step with the model has not finished after {self._seconds:g} seconds."
        fix = f"Look for an endless loop. {GUARD_ADVICE} If the code is only slow, raise {SECONDS_VARIABLE}."
        return UserError(places.describe(self._find_last_place(), problem, fix))

    def _explain_death(self) -> UserError:
        with ignore(subprocess.TimeoutExpired):
            self._process.wait(DYING_SECONDS)
        self._kill()
        problem = processes.describe_death("The process that tried out the model", self._process.returncode)
        lines = files.read_tail(self._output, SHOWN_OUTPUT_BYTES).strip().splitlines()
        if lines:
            problem += f" Its last output was {lines[-1][: places.MAX_QUOTED_CHARACTERS]!r}."
        fix = "Check that your code works as a script on this machine. With --verbose you see all that it printed."
        return UserError(places.describe(self._find_last_place(), problem, fix))

    def _find_last_place(self) -> Place | None:
        """Return the line of the user's code at which the process has died."""
        with ignore(FileNotFoundError):
            return places.choose(places.in_stack(self._stack.read_text(errors="replace")))
        return None

    def _kill(self) -> None:
        """End the process, and all that the user's code has started."""
        with ignore(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _end(self) -> None:
        self._kill()
        output = files.read_tail(self._output, SHOWN_OUTPUT_BYTES).strip()
        if output:
            log.debug(f"The trial printed:\n{output}")


def _read_time_limit() -> float:
    text = os.environ.get(SECONDS_VARIABLE) or str(DEFAULT_SECONDS)
    with ignore(ValueError):
        if float(text) > 0:
            return float(text)
    raise UserError(f"{SECONDS_VARIABLE}={text} should be a number of seconds, such as 900.")


def _make_key(config: Config, code: RunCode) -> str:
    """Hash all that decides the result. Code counts by its content, so a run may be moved."""
    settings = config.flat()
    deciding = {key: value for key, value in settings.items() if key.startswith(DECIDING_KEYS) and key not in PATH_KEYS}
    for key in ("model.code", "train.loss", "optim.code"):
        deciding[key] = name_in(key, config) if key in code.sources else settings[key]
    return _digest([__version__, deciding, _describe_code(code)])


def _describe_code(code: RunCode) -> dict[str, Any]:
    return {key: copy.model_dump() for key, copy in code.describe().items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _change_texts(model: MeasuredModel, change: Callable[[str], str]) -> MeasuredModel:
    """Apply a function to each text that may name a file."""
    return replace(
        model,
        needs_gpu=model.needs_gpu and change(model.needs_gpu),
        why_not_sharded=model.why_not_sharded and change(model.why_not_sharded),
        why_memory_is_unknown=model.why_memory_is_unknown and change(model.why_memory_is_unknown),
        warnings=tuple(map(change, model.warnings)),
        why_not_on_chats=model.why_not_on_chats and change(model.why_not_on_chats),
        warning_on_chats=model.warning_on_chats and change(model.warning_on_chats),
    )
