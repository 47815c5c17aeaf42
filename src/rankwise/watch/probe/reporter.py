"""The thread that posts a process's state: its collectives, its main thread's stack, and how it ended."""

from __future__ import annotations

import faulthandler
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, Iterable

from . import board, collectives, compiling, cuda

PATIENCE = "RANKWISE_PATIENCE"  # seconds of quiet after which to look closely
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGWINCH + 3) - 3  # one that nobody else uses
SAMPLE_SECONDS = 0.25
PAUSE_SECONDS = 3
SAMPLES_PER_POST = 2
SAMPLES_PER_GPU_CHECK = 8
OUTER_FRAMES, INNER_FRAMES = 30, 50
TRACEBACK_CHARACTERS = 8000
HERE = os.path.dirname(__file__)


class Reporter:
    """A process without a `claim` posts nothing unless it joins a process group after all."""

    def __init__(self, folder: str, claim: tuple[int, int] | None) -> None:
        self._folder, self._claim, self._directory = folder, claim, os.getcwd()
        self._patience = float(os.environ[PATIENCE])
        self._main = threading.main_thread().ident or 0
        self._main_clock = getattr(time, "pthread_getcpuclockid", lambda _: time.CLOCK_PROCESS_CPUTIME_ID)(self._main)
        self._main_seconds = 0.0
        self._counts = collectives.Counts(0, 0, (), False)
        self._moved = self._free = time.monotonic()  # when the counts last changed, and when it last was not waiting
        self._sampled = self._moved
        self._examined = False
        self._board: board.Board | None = None
        self._state: dict[str, Any] = {"rank": claim and claim[0], "samples": 0, "waiting": 0, "loading": 0}
        self._busy, self._stopped = threading.Lock(), threading.Event()
        if claim:
            self._post()
        threading.Thread(target=self._run, name="rankwise-probe", daemon=True).start()

    def tally(self, *counts: int) -> None:
        if self._board:
            self._board.post_tally(*counts)

    def leaving(self, status: object, error: BaseException | None) -> None:
        if threading.get_ident() != self._main or self._state.get("error"):
            return
        facts: dict[str, Any] = {"status": status if isinstance(status, int) else int(status is not None)}
        if facts["status"] and isinstance(error, Exception):
            facts.update(error=_describe(error), error_time=time.time())
            callers = list(traceback.walk_stack(error.__traceback__.tb_frame))[:0:-1] if error.__traceback__ else []
            facts["error_stack"] = self._frames(callers + list(traceback.walk_tb(error.__traceback__)))
        self._last_post(facts)

    def stop(self) -> None:
        """Before the interpreter shuts down, which aborts the process if it finds a thread inside torch."""
        self._stopped.set()
        self._last_post({"status": self._state.get("status", 1 if hasattr(sys, "last_value") else 0)})

    def for_forked_child(self, claim: tuple[int, int] | None) -> Reporter | None:
        """Threads do not survive a fork. A rank's children are its helpers, but a launcher's may become ranks."""
        if self._board and self._catches_crashes:
            faulthandler.disable()  # the child's crash must not be taken for its parent's
        return None if collectives.membership() else Reporter(self._folder, claim)

    def _last_post(self, facts: dict[str, Any]) -> None:
        self._state.update(facts)
        if self._busy.acquire(timeout=2):
            try:
                if self._board and self._state.get("error") and self._state.get("joined"):
                    self._post()  # with the last sample, which shows what it was doing before
                else:
                    self._sample(posting=True, check_gpu=False)
            finally:
                self._busy.release()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the host's threads
        for turn in itertools.count():
            if self._stopped.wait(SAMPLE_SECONDS):
                return
            with self._busy, suppress(Exception):
                if self._stopped.is_set() or self._state.get("error"):
                    return
                self._sample(posting=turn % SAMPLES_PER_POST == 0, check_gpu=turn % SAMPLES_PER_GPU_CHECK == 0)

    def _sample(self, *, posting: bool, check_gpu: bool) -> None:
        state, now, member = self._state, time.monotonic(), collectives.membership()
        gap, self._sampled = now - self._sampled, now
        if gap > PAUSE_SECONDS:  # Slurm may suspend a whole job for hours, and that is no wait
            self._moved, self._free = self._moved + gap, self._free + gap
        threads = sys._current_frames()
        frame = threads.get(self._main)
        del threads[threading.get_ident()]  # or this function's frame would refer to itself, and never be freed
        frames = list(traceback.walk_stack(frame))[::-1] if frame else []
        joining = next((frame for frame, _ in frames if frame.f_code.co_name == "init_process_group"), None)
        joining = joining if joining and "/torch/" in joining.f_code.co_filename else None
        if member:
            if not state.get("joined"):
                self._moved = self._free = now
            state.update(rank=member[0], size=member[1], joined=True)
            counts = collectives.count()
            if counts != self._counts:
                self._counts, self._moved, self._free, self._examined = counts, now, now, False
                state.update(enqueued=counts.enqueued, recorded=counts.recorded, pending=None, calls={}, handling=None)
        elif joining:
            state.update(_intended_place(joining))
        state["left"] = state.get("joined", False) and not member
        if state["rank"] is None:
            return
        if now - self._moved >= self._patience and not self._examined:
            self._examined = True
            state["handling"] = self._exception_in_hand()
            state.update(collectives.examine(self._counts.open_in) if member else {"pending": None})

        waiting = bool(joining) or bool(member and frame and self._is_waiting(frame))
        self._free = self._free if waiting else now
        state.update(joining=bool(joining), quiet=now - self._moved, waited=now - self._free)
        state["samples"] += 1
        state["waiting"] += waiting
        state["loading"] += any(frame.f_code.co_filename.endswith("/data/dataloader.py") for frame, _ in frames)
        if check_gpu:
            state["gpu"] = cuda.uuid_in_use(self._claim[1] if self._claim else 0) or state.get("gpu")
        if posting:
            compiler = compiling.awaited_compiler(frame, threads.values()) if frame else []
            state["stack"] = self._frames(frames) + self._frames(compiler)
            self._post()

    def _is_waiting(self, innermost: FrameType) -> bool:
        before, self._main_seconds = self._main_seconds, time.clock_gettime(self._main_clock)
        file = innermost.f_code.co_filename
        if self._state.get("pending") or "nccl" in self._counts.open_in:
            return True  # on a GPU the host runs ahead, and blocks wherever it next needs a result
        if self._counts.open_in and not self._examined:  # gloo's count also lags if its threads finish out of order
            return ("/torch/" in file and "/utils/data/" not in file) or "wait" in innermost.f_code.co_names
        if file.endswith(("/torch/distributed/distributed_c10d.py", "/torch/distributed/utils.py")):
            return True  # NCCL spins while it connects, before anything is recorded
        # Not counted: send and recv, and everything if the recorder is off.
        in_torch = "/torch/distributed/" in file or (not self._counts.recorded and "/torch/autograd/" in file)
        return in_torch and self._main_seconds == before

    def _exception_in_hand(self) -> str | None:
        """One whose `finally` hangs is never printed."""
        error: Any = sys._current_exceptions().get(self._main) if hasattr(sys, "_current_exceptions") else None
        error = error[1] if isinstance(error, tuple) else error
        return _describe(error) if isinstance(error, Exception) else None

    def _frames(self, frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int, str]]:
        """Outermost first."""
        stack = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
        del stack[OUTER_FRAMES:-INNER_FRAMES]
        return [
            (file if file.startswith(("/", "<")) else os.path.join(self._directory, file), line, function)
            for file, line, function in stack
            if not file.startswith(HERE)
        ]

    def _post(self) -> None:
        if self._board is None:
            self._catches_crashes = not faulthandler.is_enabled()
            self._board = board.Board(self._folder)
            # faulthandler needs no GIL, so it gives the stack of a rank that has aborted or that starves this thread.
            stacks = os.open(board.path(self._folder, os.getpid(), "stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            faulthandler.register(STACK_SIGNAL, stacks)
            if self._catches_crashes:
                faulthandler.enable(stacks)
        self._board.post(self._state)


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    half = TRACEBACK_CHARACTERS // 2
    return text if len(text) <= TRACEBACK_CHARACTERS else f"{text[:half]}\n  ...\n  {text[-half:]}"


def _intended_place(joining: FrameType) -> dict[str, int]:
    place, arguments = {}, joining.f_locals
    for key, argument, variable in (("rank", "rank", "RANK"), ("size", "world_size", "WORLD_SIZE")):
        value = arguments.get(argument, -1)
        if isinstance(value, int) and (value >= 0 or os.environ.get(variable, "").isdigit()):
            place[key] = value if value >= 0 else int(os.environ[variable])
    return place
