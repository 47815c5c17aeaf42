"""Putting one rank under Nsight Systems, whoever launched it.

The process that was launched stays behind as a stand-in. It runs its own command line again under nsys, passes signals
to that copy (nsys would die of SIGUSR1), and exits as the copy did. If nsys refuses to start the copy, it tries with
less, and at last carries on as the rank itself.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from . import board, cuda, place
from .window import CAPTURE_RANGE, publish, say, settings

INSIDE = "RANKWISE_NSYS_INSIDE"  # for the copy: the file that tells it who it is
UNDO = "RANKWISE_NSYS_UNDO"  # the variables that nsys changed, for ranks that a profiled rank launches
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
SPAWNS_RANKS = re.compile(r"\b(mp|multiprocessing)\.(spawn|start_processes)\(|ddp_spawn")
HELP_SECONDS = 60


def enter(folder: str) -> tuple[int, int] | None:
    """Returns this process's claim, unless it has become a stand-in, which exits instead."""
    if INSIDE in os.environ:
        return _arrive(os.environ.pop(INSIDE))
    claim = place.claim()
    asked = claim and settings(claim[0])
    if claim and asked and asked["tool"] == "nsys" and not _is_parent_of_ranks():
        _StandIn(folder, claim, asked).run()
    return claim


def _is_parent_of_ranks() -> bool:
    with suppress(OSError, IndexError), open(sys.argv[0], errors="replace") as script:
        return "LOCAL_RANK" not in os.environ and bool(SPAWNS_RANKS.search(script.read(2**20)))
    return False


def _arrive(note: str) -> tuple[int, int]:
    with open(note) as file:
        told = json.load(file)
    for stream, original in told["streams"]:  # not through nsys, which stores all output in the report
        os.dup2(original, stream)
        os.close(original)
    signal.pthread_sigmask(signal.SIG_SETMASK, told["blocked"])
    for number in told["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    changed = [name for name, value in os.environ.items() if re.search("NSYS|QUADD|INJECTION|CUPTI|^LD_PRE", name)]
    os.environ[UNDO] = json.dumps({name: told["before"].get(name) for name in changed if name not in told["same"]})
    own_board = board.path(os.path.dirname(note), os.getpid())
    open(own_board, "w").close()
    os.link(own_board, note + ".posts")  # the watcher removes the first name as soon as we have gone
    os.symlink(str(os.getpid()), note + ".pid")
    return told["rank"], told["local_rank"]


class _StandIn:
    def __init__(self, folder: str, claim: tuple[int, int], asked: dict[str, Any]) -> None:
        (self._rank, self._local_rank), self._asked = claim, asked
        self._note = board.path(folder, os.getpid(), "nsys")
        self._report = os.path.join(asked["folder"], f".{os.uname().nodename}-{os.getpid()}")
        self._log = self._report + ".log"
        undo = json.loads(os.environ.get(UNDO, "{}"))
        self._environment = {name: value for name, value in {**os.environ, **undo}.items() if value is not None}
        self._signals: list[int] = []

    def run(self) -> None:
        streams = [(stream, os.dup(stream)) for stream in (1, 2)]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        ignored = [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
        handlers = {number: signal.getsignal(number) for number in PASSED_ON}
        try:
            for _, original in streams:
                os.set_inheritable(original, True)
            with open(self._note, "w") as file:
                same = [name for name in self._environment if name.startswith(("NSYS", "CUPTI"))]
                before = {"LD_PRELOAD": self._environment.get("LD_PRELOAD")}
                told = {"streams": streams, "blocked": list(blocked), "ignored": ignored, "before": before}
                json.dump(dict(told, same=same, rank=self._rank, local_rank=self._local_rank), file)
            for number in PASSED_ON:
                signal.signal(number, lambda number, _: self._signals.append(number))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
            metrics = self._gpu_metrics() if self._asked["gpu_metrics"] else None
            if metrics:
                say(f"Rank {self._rank} is profiled without GPU metrics. nsys said: {self._try([metrics])}")
            self._try([])  # now and then nsys loses its own agent while it starts, so it gets a second try
            say(f"Rank {self._rank} runs without a profile. nsys said: {self._try([])}")
        except (OSError, subprocess.SubprocessError) as error:
            say(f"Rank {self._rank} runs without a profile: {error}")
        finally:
            for _, original in streams:
                os.close(original)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for received in self._signals:
                os.kill(os.getpid(), received)

    def _gpu_metrics(self) -> str | None:
        """The option for this rank's own GPU. nsys numbers GPUs its own way, whatever CUDA_VISIBLE_DEVICES says."""
        usage = self._ask("--help")
        flag = "--gpu-metrics-devices" if "--gpu-metrics-devices" in usage else "--gpu-metrics-device"
        listing, address = self._ask(f"{flag}=help"), cuda.bus_id_to_come(self._local_rank)
        for line in listing.partition("not supported:")[0].splitlines():
            number = re.match(r"\s*(\d+): ", line)
            if number and address and address[-10:].lower() in line.lower():
                return f"{flag}={number[1]}"
        say(f"Rank {self._rank} is profiled without GPU metrics. nsys said: {_gist(listing)}")
        return None

    def _ask(self, option: str) -> str:
        command = [self._asked["nsys"], "profile", option]
        done = subprocess.run(command, env=self._environment, capture_output=True, timeout=HELP_SECONDS)
        return (done.stdout + done.stderr).decode(errors="replace")

    def _try(self, options: list[str]) -> str:
        """Returns only if nsys did not start the copy, with what it said."""
        if self._asked["steps"]:
            options = [*options, "--capture-range=nvtx", f"--nvtx-capture={CAPTURE_RANGE}", "--capture-range-end=stop"]
        command = [self._asked["nsys"], "profile", "--trace=cuda,nvtx", "--kill=none", "--wait=primary", *options]
        command += ["--force-overwrite=true", f"--output={self._report.replace('%', '%%')}.nsys-rep"]
        command += [sys.executable, *place.command_line()[1:]]
        environment = dict(self._environment, NSYS_NVTX_PROFILER_REGISTER_ONLY="0", **{INSIDE: self._note})
        with open(self._log, "w+", errors="replace") as log:
            nsys = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, close_fds=False, start_new_session=True
            )
            while nsys.poll() is None or self._signal(0):
                while self._signals and self._signal(self._signals[0]):
                    self._signals.pop(0)
                time.sleep(0.1)
            log.seek(0)
            said = _gist(log.read(2**16))
        with suppress(OSError):
            os.unlink(self._log)
        if self._pid():
            self._finish(nsys.returncode, said)
        return said

    def _pid(self) -> int:
        with suppress(OSError):
            return int(os.readlink(self._note + ".pid"))
        return 0

    def _signal(self, number: int) -> bool:
        """False if the copy is not running."""
        with suppress(OSError), open(f"/proc/{self._pid()}/stat") as stat:
            if stat.read().rpartition(") ")[2][0] != "Z":
                os.kill(self._pid(), number)
                return True
        return False

    def _finish(self, status: int, said: str) -> NoReturn:
        state = None
        with suppress(OSError):
            state = board.read(self._note + ".posts")
        try:
            if state:
                publish(self._report + ".nsys-rep", state["rank"], ".nsys-rep")
            else:  # it never imported torch, so it was some other step of the user's script
                os.unlink(self._report + ".nsys-rep")
        except OSError:
            if state:
                reason = "It may not have reached --profile-steps. " if self._asked["steps"] else ""
                say(f"nsys wrote no report for rank {state['rank']}. {reason}It said: {said or 'nothing'}")
                status = state.get("status", status)  # nsys's own failure is not the job's
        if 128 < status < 128 + signal.NSIG:
            with suppress(OSError):
                signal.signal(status - 128, signal.SIG_DFL)
            os.kill(os.getpid(), status - 128)
        os._exit(status % 256)


def _gist(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if not re.match(r"\s*(usage:|Try |WARNING|\[\d/|$)", line)]
    return " ".join(lines)[:400]
