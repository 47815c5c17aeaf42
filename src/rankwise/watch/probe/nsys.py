"""Running one rank under Nsight Systems (nsys), whichever launcher started it.

The process that the launcher started becomes a proxy. It runs its own command line again under nsys, and that copy is
the real rank. The proxy passes signals directly to the copy, because nsys would die of SIGUSR1. In the end it exits in
the same way as the copy.

If nsys refuses to start the copy, the proxy tries again with fewer options. If that fails too, the proxy continues as
the rank itself, without a profile.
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
from typing import NamedTuple, NoReturn

from . import cuda, identity, shared_state
from .profiles import CAPTURE_RANGE, ProfileSettings, partial_path, print_notice, publish, read_settings

HANDOVER = "RANKWISE_NSYS_INSIDE"  # this variable gives the copy the path of the file with its `_Handover`
UNDO = "RANKWISE_NSYS_UNDO"  # the old values of the variables that nsys changed, for ranks that the copy launches
# The copy creates two more files. Their paths are that of the handover file with these suffixes.
PID_SUFFIX = ".pid"
STATE_SUFFIX = ".posts"

FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
SIGNAL_STATUS_BASE = 128  # nsys, like a shell, exits with this plus the number of the signal that killed its program
SPAWNS_RANKS = re.compile(r"\b(mp|multiprocessing)\.(spawn|start_processes)\(|ddp_spawn")
SET_BY_NSYS = re.compile("NSYS|QUADD|INJECTION|CUPTI|^LD_PRE")
UNIMPORTANT_LINE = re.compile(r"\s*(usage:|Try |WARNING|\[\d/|$)")
BUS_ID_CHARACTERS = len("00:a1:00.0")  # only the end is compared, because the width of the PCI domain varies
HELP_SECONDS = 60
POLL_SECONDS = 0.1
MAX_SCRIPT_CHARACTERS = 2**20
MAX_LOG_CHARACTERS = 2**16
MAX_SUMMARY_CHARACTERS = 400


class _Handover(NamedTuple):
    """What the copy needs to take the proxy's place."""

    rank: int
    local_rank: int
    streams: list[tuple[int, int]]  # stdout and stderr, each with a duplicate that nsys does not capture
    blocked_signals: list[int]
    ignored_signals: list[int]
    ld_preload: str | None  # its value before nsys changed it
    own_variables: list[str]  # they look like nsys's, but the user has set them


def claim_rank_under_nsys(folder: str) -> tuple[int, int] | None:
    """Return the rank and local rank, as `identity.claim_rank` does. A process that becomes a proxy exits instead."""
    if HANDOVER in os.environ:
        return _take_over(os.environ.pop(HANDOVER))
    claim = identity.claim_rank()
    if claim is None:
        return None
    rank, local_rank = claim
    settings = read_settings(rank)
    if settings and settings.tool == "nsys" and not _is_parent_of_ranks():
        _NsysProxy(folder, rank, local_rank, settings).run()
    return claim


def _is_parent_of_ranks() -> bool:
    """Tell whether this process will start the ranks with mp.spawn, going by the text of its script."""
    if "LOCAL_RANK" in os.environ:
        return False
    with suppress(OSError, IndexError), open(sys.argv[0], errors="replace") as script:
        return bool(SPAWNS_RANKS.search(script.read(MAX_SCRIPT_CHARACTERS)))
    return False


def _take_over(handover_file: str) -> tuple[int, int]:
    """Set up the copy as the proxy was set up, and return its rank and local rank."""
    with open(handover_file) as file:
        handover = _Handover(**json.load(file))

    for stream, duplicate in handover.streams:  # bypass nsys, which would store all output in its report
        os.dup2(duplicate, stream)
        os.close(duplicate)
    signal.pthread_sigmask(signal.SIG_SETMASK, handover.blocked_signals)
    for number in handover.ignored_signals:
        signal.signal(number, signal.SIG_IGN)

    old_values = {"LD_PRELOAD": handover.ld_preload}
    changed = [name for name in os.environ if SET_BY_NSYS.search(name) and name not in handover.own_variables]
    os.environ[UNDO] = json.dumps({name: old_values.get(name) for name in changed})

    # The watcher removes our state file as soon as we have ended. The proxy reads it later, under a second name.
    state_file = shared_state.path(os.path.dirname(handover_file), os.getpid())
    open(state_file, "w").close()
    os.link(state_file, handover_file + STATE_SUFFIX)
    os.symlink(str(os.getpid()), handover_file + PID_SUFFIX)
    return handover.rank, handover.local_rank


class _NsysProxy:
    """Runs a copy of this process under nsys."""

    def __init__(self, folder: str, rank: int, local_rank: int, settings: ProfileSettings) -> None:
        self._rank = rank
        self._local_rank = local_rank
        self._settings = settings
        self._handover_file = shared_state.path(folder, os.getpid(), "nsys")
        self._report_file = partial_path(settings.folder) + ".nsys-rep"
        self._log_file = partial_path(settings.folder) + ".log"
        self._environment = _environment_before_nsys()
        self._unsent_signals: list[int] = []

    def run(self) -> None:
        """Run the copy and exit. If nsys cannot start the copy, restore this process as it was and return."""
        streams = [(stream, os.dup(stream)) for stream in (1, 2)]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        handlers = {number: signal.getsignal(number) for number in FORWARDED_SIGNALS}
        try:
            self._write_handover(streams, list(blocked))
            for number in FORWARDED_SIGNALS:
                signal.signal(number, lambda received, _: self._unsent_signals.append(received))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)
            self._try_each_way()
        except (OSError, subprocess.SubprocessError) as error:
            print_notice(f"Rank {self._rank} runs without a profile: {error}")
        finally:
            for _, duplicate in streams:
                os.close(duplicate)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for received in self._unsent_signals:
                os.kill(os.getpid(), received)

    def _write_handover(self, streams: list[tuple[int, int]], blocked_signals: list[int]) -> None:
        for _, duplicate in streams:
            os.set_inheritable(duplicate, True)
        handover = _Handover(
            rank=self._rank,
            local_rank=self._local_rank,
            streams=streams,
            blocked_signals=blocked_signals,
            ignored_signals=[number for number in FORWARDED_SIGNALS if signal.getsignal(number) == signal.SIG_IGN],
            ld_preload=self._environment.get("LD_PRELOAD"),
            own_variables=[name for name in self._environment if name.startswith(("NSYS", "CUPTI"))],
        )
        with open(self._handover_file, "w") as file:
            json.dump(handover._asdict(), file)

    def _try_each_way(self) -> None:
        """Try nsys with GPU metrics, then without. Return only if it never started the copy."""
        if self._settings.gpu_metrics:
            metrics_option = self._find_gpu_metrics_option()
            if metrics_option:
                refusal = self._run_nsys([metrics_option])
                print_notice(f"Rank {self._rank} is profiled without GPU metrics. nsys said: {refusal}")
        self._run_nsys([])
        # nsys sometimes loses the connection to its own agent while it starts, so it gets a second try.
        refusal = self._run_nsys([])
        print_notice(f"Rank {self._rank} runs without a profile. nsys said: {refusal}")

    def _find_gpu_metrics_option(self) -> str | None:
        """Return the option that selects this rank's GPU. nsys has its own numbers and ignores CUDA_VISIBLE_DEVICES."""
        flag = "--gpu-metrics-devices"
        if flag not in self._ask_nsys("--help"):
            flag = "--gpu-metrics-device"  # as older versions call it
        listing = self._ask_nsys(f"{flag}=help")
        supported_gpus = listing.partition("not supported:")[0]
        bus_id = cuda.predict_bus_id(self._local_rank)
        if bus_id:
            for line in supported_gpus.splitlines():
                numbered = re.match(r"\s*(\d+): ", line)
                if numbered and bus_id[-BUS_ID_CHARACTERS:].lower() in line.lower():
                    return f"{flag}={numbered[1]}"
        print_notice(f"Rank {self._rank} is profiled without GPU metrics. nsys said: {_summarise(listing)}")
        return None

    def _ask_nsys(self, option: str) -> str:
        command = [self._settings.nsys, "profile", option]
        result = subprocess.run(command, env=self._environment, capture_output=True, timeout=HELP_SECONDS)
        return (result.stdout + result.stderr).decode(errors="replace")

    def _run_nsys(self, options: list[str]) -> str:
        """Run the copy under nsys and exit. If nsys did not start the copy, return what nsys printed."""
        environment = dict(self._environment, NSYS_NVTX_PROFILER_REGISTER_ONLY="0")
        environment[HANDOVER] = self._handover_file
        command = self._build_command(options)
        with open(self._log_file, "w+", errors="replace") as log:
            nsys = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, close_fds=False, start_new_session=True
            )
            while nsys.poll() is None or self._is_copy_running():
                self._forward_signals()
                time.sleep(POLL_SECONDS)
            log.seek(0)
            output = _summarise(log.read(MAX_LOG_CHARACTERS))
        with suppress(OSError):
            os.unlink(self._log_file)
        if self._read_copy_pid():
            _exit_with(self._publish_report(nsys.returncode, output))
        return output

    def _build_command(self, options: list[str]) -> list[str]:
        command = [self._settings.nsys, "profile", "--trace=cuda,nvtx", "--kill=none", "--wait=primary", *options]
        if self._settings.steps:
            command += ["--capture-range=nvtx", f"--nvtx-capture={CAPTURE_RANGE}", "--capture-range-end=stop"]
        escaped_path = self._report_file.replace("%", "%%")
        command += ["--force-overwrite=true", f"--output={escaped_path}"]
        return [*command, sys.executable, *identity.read_command_line()[1:]]

    def _read_copy_pid(self) -> int:
        """Return the process id of the copy, or 0 if it has not started."""
        with suppress(OSError):
            return int(os.readlink(self._handover_file + PID_SUFFIX))
        return 0

    def _is_copy_running(self) -> bool:
        return self._signal_copy(0)  # signal 0 only checks that the process exists

    def _forward_signals(self) -> None:
        """Send the copy the signals that we have received. They wait in the list until the copy is running."""
        while self._unsent_signals and self._signal_copy(self._unsent_signals[0]):
            self._unsent_signals.pop(0)

    def _signal_copy(self, number: int) -> bool:
        """Send a signal to the copy. Return False if the copy is not running."""
        pid = self._read_copy_pid()
        with suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            is_zombie = stat.read().rpartition(") ")[2].startswith("Z")
            if not is_zombie:
                os.kill(pid, number)
                return True
        return False

    def _publish_report(self, nsys_status: int, nsys_output: str) -> int:
        """Give the report its final name, and return the exit status of the copy."""
        state = None
        with suppress(OSError):
            state = shared_state.read(self._handover_file + STATE_SUFFIX)
        if not state:  # the copy never imported torch, so it was not a rank but another step of the user's script
            with suppress(OSError):
                os.unlink(self._report_file)
            return nsys_status

        try:
            publish(self._report_file, state["rank"], ".nsys-rep")
        except OSError:
            notice = f"nsys wrote no report for rank {state['rank']}."
            if self._settings.steps:
                notice += " The rank may not have reached --profile-steps."
            print_notice(f"{notice} nsys said: {nsys_output or 'nothing'}")
            return state.get("status", nsys_status)  # a failure of nsys is not a failure of the job
        return nsys_status


def _environment_before_nsys() -> dict[str, str]:
    """Return our environment without the changes that nsys made for the rank that launched us, if there is one."""
    variables = {**os.environ, **json.loads(os.environ.get(UNDO, "{}"))}
    return {name: value for name, value in variables.items() if value is not None}


def _exit_with(status: int) -> NoReturn:
    """Exit with this status. If it stands for a signal, die of that signal."""
    number = status - SIGNAL_STATUS_BASE
    if 0 < number < signal.NSIG:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    os._exit(status % 256)


def _summarise(output: str) -> str:
    """Return the important part of nsys's output as one line."""
    lines = [line.strip() for line in output.splitlines() if not UNIMPORTANT_LINE.match(line)]
    return " ".join(lines)[:MAX_SUMMARY_CHARACTERS]
