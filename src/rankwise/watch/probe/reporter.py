"""The thread that posts the state of a process: its collectives, the stack of its main thread, and how it ended.

The keys of the state are the fields of `RankState` in watch/ranks.py, which describes them.
"""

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
from typing import Any, List, Tuple

from . import collectives, compiling, cuda, identity, shared_state

PATIENCE = "RANKWISE_PATIENCE"  # this variable holds the seconds without progress after which the probe looks closely
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGWINCH + 3) - 3  # a signal that no other program uses
SAMPLE_SECONDS = 0.25
SAMPLES_PER_POST = 2
SAMPLES_PER_GPU_CHECK = 8
PAUSE_SECONDS = 3  # a longer gap between two samples means that the process was suspended
LOCK_SECONDS = 2
MAX_OUTER_FRAMES = 30
MAX_INNER_FRAMES = 50
MAX_TRACEBACK_CHARACTERS = 8000
PROBE_FOLDER = os.path.dirname(__file__)
COLLECTIVE_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/utils.py")

Frames = List[Tuple[FrameType, int]]  # with their line numbers, outermost first


class Reporter:
    """Samples the process from a background thread.

    `claim` is the rank and local rank that the process seems to have. A process without one posts nothing, unless it
    joins a process group after all.
    """

    def __init__(self, folder: str, claim: tuple[int, int] | None) -> None:
        rank = None
        self._local_rank = 0
        if claim:
            rank, self._local_rank = claim
        self._folder = folder
        self._start_directory = os.getcwd()
        self._patience = float(os.environ[PATIENCE])

        self._main_thread = threading.main_thread().ident or 0
        self._main_cpu_clock = _find_cpu_clock(self._main_thread)
        self._main_cpu_seconds = 0.0

        now = time.monotonic()
        self._sampled_at = now
        self._progress_at = now  # when a collective last began or ended
        self._not_waiting_at = now  # when the main thread was last seen outside a collective
        self._counts = collectives.CollectiveCounts()
        self._has_examined = False  # whether the flight recorder has been read since the last progress

        self._state: dict[str, Any] = {"rank": rank, "samples": 0, "waiting": 0, "loading": 0}
        self._shared: shared_state.SharedState | None = None
        self._handles_crashes = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        if claim:
            self._post()
        threading.Thread(target=self._run, name="rankwise-probe", daemon=True).start()

    def report_loader(self, *counts: int) -> None:
        """Post the counts of a DataLoader."""
        if self._shared:
            self._shared.post_loader_counts(*counts)

    def report_exit(self, status: object, error: BaseException | None) -> None:
        """Post that the process is exiting. `status` is what `sys.exit` takes, and `error` is the reason, if any."""
        if threading.get_ident() != self._main_thread or self._state.get("error"):
            return
        if status is None:
            status = 0
        elif not isinstance(status, int):  # a message
            status = 1

        changes: dict[str, Any] = {"status": status}
        if status and isinstance(error, Exception):
            changes["error"] = _format_error(error)
            changes["error_time"] = time.time()
            changes["error_stack"] = self._describe_frames(_list_error_frames(error))
        self._post_last(changes)

    def stop(self) -> None:
        """Stop the thread. The interpreter would abort the process if it found a thread inside torch at shutdown."""
        self._stopped.set()
        had_uncaught_error = hasattr(sys, "last_value")
        default_status = 1 if had_uncaught_error else 0
        self._post_last({"status": self._state.get("status", default_status)})

    def start_in_forked_child(self, claim: tuple[int, int] | None) -> Reporter | None:
        """Return a new reporter for a forked child, since threads do not survive a fork.

        The child of a launcher may become a rank. The child of a rank is only a helper, and gets no reporter.
        """
        if self._handles_crashes:
            faulthandler.disable()  # a crash of the child must not be taken for a crash of its parent
        if collectives.find_membership():
            return None
        return Reporter(self._folder, claim)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are for the job's own threads
        for turn in itertools.count():
            if self._stopped.wait(SAMPLE_SECONDS):
                return
            with self._lock, suppress(Exception):
                if self._stopped.is_set() or self._state.get("error"):
                    return
                self._sample(post=turn % SAMPLES_PER_POST == 0, check_gpu=turn % SAMPLES_PER_GPU_CHECK == 0)

    def _post_last(self, changes: dict[str, Any]) -> None:
        self._state.update(changes)
        if not self._lock.acquire(timeout=LOCK_SECONDS):
            return
        try:
            if self._shared and self._state.get("error") and self._state.get("joined"):
                self._post()  # keep the last sample, which shows what the rank was doing before the error
            else:
                self._sample(post=True, check_gpu=False)
        finally:
            self._lock.release()

    def _sample(self, *, post: bool, check_gpu: bool) -> None:
        """Look at the main thread and at the collectives, and update the state."""
        now = time.monotonic()
        membership = collectives.find_membership()
        self._discount_pause(now)

        threads = sys._current_frames()
        innermost = threads.get(self._main_thread)
        del threads[threading.get_ident()]  # otherwise this function's frame would refer to itself, and not be freed
        frames = compiling.list_frames(innermost) if innermost else []
        joining_frame = _find_joining_frame(frames)

        self._update_membership(membership, joining_frame, now)
        if self._state["rank"] is None:
            return
        if now - self._progress_at >= self._patience and not self._has_examined:
            self._examine(is_member=membership is not None)

        is_waiting = joining_frame is not None
        if membership and innermost and not is_waiting:
            is_waiting = self._is_in_collective(innermost)
        self._state["joining"] = joining_frame is not None
        self._count_sample(frames, is_waiting, now)

        if check_gpu:
            self._state["gpu"] = cuda.find_uuid_in_use(self._local_rank) or self._state.get("gpu")
        if post:
            stack = self._describe_frames(frames)
            if innermost:
                stack += self._describe_frames(compiling.find_awaited_compiler(innermost, threads.values()))
            self._state["stack"] = stack
            self._post()

    def _discount_pause(self, now: float) -> None:
        """Do not count the time in which the process was suspended. Slurm may suspend a whole job for hours."""
        gap = now - self._sampled_at
        self._sampled_at = now
        if gap > PAUSE_SECONDS:
            self._progress_at += gap
            self._not_waiting_at += gap

    def _update_membership(
        self, membership: collectives.Membership | None, joining_frame: FrameType | None, now: float
    ) -> None:
        """Record which rank this process is, and how many collectives it has begun."""
        state = self._state
        if membership:
            if not state.get("joined"):
                self._record_progress(now)
            state.update(rank=membership.rank, size=membership.world_size, joined=True)
            counts = collectives.count()
            if counts != self._counts:
                self._counts = counts
                self._record_progress(now)
                self._has_examined = False
                state.update(enqueued=counts.enqueued, recorded=counts.recorded, pending=None, calls={}, handling=None)
        elif joining_frame:
            state.update(_read_intended_membership(joining_frame))
        state["left"] = state.get("joined", False) and not membership

    def _record_progress(self, now: float) -> None:
        self._progress_at = now
        self._not_waiting_at = now

    def _examine(self, *, is_member: bool) -> None:
        """Collect the details that are too expensive for every sample."""
        self._has_examined = True
        self._state["handling"] = self._find_unprinted_exception()
        if is_member:
            self._state.update(collectives.examine(self._counts.open_in))
        else:
            self._state["pending"] = None

    def _count_sample(self, frames: Frames, is_waiting: bool, now: float) -> None:
        state = self._state
        state["samples"] += 1
        if is_waiting:
            state["waiting"] += 1
        else:
            self._not_waiting_at = now
        if any(frame.f_code.co_filename.endswith("/data/dataloader.py") for frame, _ in frames):
            state["loading"] += 1
        state["quiet"] = now - self._progress_at
        state["waited"] = now - self._not_waiting_at

    def _is_in_collective(self, innermost: FrameType) -> bool:
        """Tell whether the main thread is waiting for a collective."""
        cpu_seconds = time.clock_gettime(self._main_cpu_clock)
        is_idle = cpu_seconds == self._main_cpu_seconds
        self._main_cpu_seconds = cpu_seconds
        file = innermost.f_code.co_filename

        if self._state.get("pending") or "nccl" in self._counts.open_in:
            return True  # the CPU runs ahead of a GPU, and blocks wherever it next needs a result
        if self._counts.open_in and not self._has_examined:
            # gloo's count also lags when its threads finish out of order, so the stack has to confirm the wait.
            is_in_torch = "/torch/" in file and "/utils/data/" not in file
            return is_in_torch or "wait" in innermost.f_code.co_names
        if file.endswith(COLLECTIVE_FILES):
            return True  # NCCL keeps the CPU busy while it connects, and has recorded nothing yet

        # The counts leave out send and recv. If the flight recorder is off, they leave out every collective.
        if "/torch/distributed/" in file:
            return is_idle
        return is_idle and not self._counts.recorded and "/torch/autograd/" in file

    def _find_unprinted_exception(self) -> str | None:
        """Return the exception that the main thread is handling. If a `finally` block hangs, it is never printed."""
        if not hasattr(sys, "_current_exceptions"):  # before Python 3.10
            return None
        error: Any = sys._current_exceptions().get(self._main_thread)
        if isinstance(error, tuple):  # before Python 3.12
            error = error[1]
        if isinstance(error, Exception):
            return _format_error(error)
        return None

    def _describe_frames(self, frames: Frames) -> list[tuple[str, int, str]]:
        """Return the file, line and function of each frame. A deep stack loses its middle."""
        kept = list(frames)
        del kept[MAX_OUTER_FRAMES:-MAX_INNER_FRAMES]
        stack = []
        for frame, line in kept:
            file = frame.f_code.co_filename
            if file.startswith(PROBE_FOLDER):
                continue
            if not file.startswith(("/", "<")):  # "<" begins a name such as <string>
                file = os.path.join(self._start_directory, file)
            stack.append((file, line or 0, frame.f_code.co_name))
        return stack

    def _post(self) -> None:
        if self._shared is None:
            self._shared = shared_state.SharedState(self._folder)
            self._enable_stack_dumps()
        self._shared.post(self._state)

    def _enable_stack_dumps(self) -> None:
        """Let faulthandler write the stack to a file, after a crash or when the watcher sends STACK_SIGNAL.

        faulthandler does not need the GIL, so it works when this thread cannot run.
        """
        self._handles_crashes = not faulthandler.is_enabled()
        path = shared_state.path(self._folder, os.getpid(), "stack")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACK_SIGNAL, descriptor)
        if self._handles_crashes:
            faulthandler.enable(descriptor)


def _find_cpu_clock(thread: int) -> int:
    """Return the clock of a thread's CPU time, or that of the whole process where threads have none."""
    if hasattr(time, "pthread_getcpuclockid"):
        return time.pthread_getcpuclockid(thread)
    return time.CLOCK_PROCESS_CPUTIME_ID


def _format_error(error: BaseException) -> str:
    """Return the traceback as text. A long one loses its middle."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if len(text) <= MAX_TRACEBACK_CHARACTERS:
        return text
    half = MAX_TRACEBACK_CHARACTERS // 2
    return f"{text[:half]}\n  ...\n  {text[-half:]}"


def _list_error_frames(error: BaseException) -> Frames:
    """Return the complete stack at which an error was raised. Its traceback starts only where it was caught."""
    if error.__traceback__ is None:
        return []
    callers = compiling.list_frames(error.__traceback__.tb_frame)[:-1]
    return callers + list(traceback.walk_tb(error.__traceback__))


def _find_joining_frame(frames: Frames) -> FrameType | None:
    """Return the frame of torch's `init_process_group`, if the stack is inside it."""
    for frame, _ in frames:
        if frame.f_code.co_name == "init_process_group" and "/torch/" in frame.f_code.co_filename:
            return frame
    return None


def _read_intended_membership(joining_frame: FrameType) -> dict[str, int]:
    """Return the rank and the size that `init_process_group` was given, as far as they are known."""
    known = {}
    for key, argument, variable in (("rank", "rank", "RANK"), ("size", "world_size", "WORLD_SIZE")):
        value = joining_frame.f_locals.get(argument, -1)
        if isinstance(value, int) and value < 0:  # torch then takes it from the environment
            value = identity.read_number(variable)
        if isinstance(value, int):
            known[key] = value
    return known
