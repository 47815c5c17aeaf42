"""Each rank's GPU through NVML. It is found by the UUID that the rank reports: NVML's own numbers are not CUDA's.

A call about a sick GPU can block for good, just when the job hangs. So every call runs in a thread of its own.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pynvml

from rankwise.errors import ignore
from rankwise.watch.ranks import RankState

T = TypeVar("T")
# Bits of nvmlClocksEventReasons. Being idle or held to configured clocks is no slowdown.
THROTTLES = {0x4: "power-cap", 0x8: "hardware-slowdown", 0x20: "thermal", 0x40: "hardware-thermal", 0x80: "power-brake"}
THROTTLED_SAMPLES = 10  # in a row, before a warning
ANSWER_SECONDS = 0.2  # that the watcher waits for a call; a later answer goes into the next sample
SILENT_SECONDS = 60  # without an answer, before a warning


class _Call(Generic[T]):
    """A call in the background. The thread is a daemon, so that one which never returns cannot delay our exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.result: T | None = None
        self.began = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()
        self._thread.join(ANSWER_SECONDS)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def _run(self, function: Callable[[], T]) -> None:
        self.result = function()


class Gpus:
    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}  # by subject
        self.faults: dict[int, str] = {}  # by rank
        self._first_errors: dict[str, int] = {}
        self._throttled: Counter[int] = Counter()
        self._readings: dict[int, _Call[dict[str, Any]]] = {}  # by rank, until their answer has been taken
        self._opening = _Call(_open)

    @property
    def problem(self) -> str | None:
        """Why NVML cannot be used, once that is known."""
        return self._opening.result

    def close(self) -> None:
        if self._is_open() and all(reading.is_done for reading in self._readings.values()):
            _Call(_close)

    def sample(self, rank: RankState) -> dict[str, Any] | None:
        """Return the readings of the rank's GPU, or None if NVML has not answered."""
        if not self._is_open() or not (uuid := rank.gpu):
            return None
        if rank.rank not in self._readings:
            self._readings[rank.rank] = _Call(lambda: _read(uuid))
        reading = self._readings[rank.rank]
        if not reading.is_done:
            if time.monotonic() - reading.began > SILENT_SECONDS:
                self.warnings[f"silent {uuid}"] = f"NVML does not answer about {_name(rank)}"
            return None
        del self._readings[rank.rank]
        if values := reading.result:
            self._judge(rank, values)
        return values

    def _is_open(self) -> bool:
        return self._opening.is_done and not self.problem

    def _judge(self, rank: RankState, values: dict[str, Any]) -> None:
        if values.pop("lost", False):
            self._fault(rank, "has fallen off the bus")
        errors = values.get("ecc_uncorrected", 0)
        if errors > self._first_errors.setdefault(values["uuid"], errors):
            self._fault(rank, "has had an uncorrectable ECC error")
        slowed = [reason for reason in values.get("throttled", ()) if reason != "power-cap"]  # usual at full load
        self._throttled[rank.rank] = self._throttled[rank.rank] + 1 if slowed else 0
        if self._throttled[rank.rank] >= THROTTLED_SAMPLES:
            self.warnings[f"throttled {rank.gpu}"] = f"{_name(rank)} keeps slowing down: {', '.join(slowed)}"

    def _fault(self, rank: RankState, what: str) -> None:
        self.faults[rank.rank] = self.warnings[f"fault {rank.gpu}"] = f"{_name(rank)} {what}"


def _open() -> str | None:
    """Start NVML, or return why that failed."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    return None


def _close() -> None:
    with ignore(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _read(uuid: str) -> dict[str, Any]:
    """Read one GPU. A value that it does not offer is left out."""
    values: dict[str, Any] = {"uuid": uuid}
    for name, read in _READINGS.items():
        try:
            values[name] = read(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                values["lost"] = True
    return values


def _name(rank: RankState) -> str:
    return f"rank {rank.rank}'s GPU on {rank.host} ({rank.gpu})"


def _throttles(gpu: Any) -> list[str]:
    try:
        bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except pynvml.NVMLError_FunctionNotFound:  # a driver before 535
        bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return [name for bit, name in THROTTLES.items() if bits & bit]


def _ecc(kind: int) -> Callable[[Any], int]:
    return lambda gpu: pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC)


_READINGS: dict[str, Callable[[Any], Any]] = {
    "utilisation": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "power": lambda gpu: round(pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000, 1),
    "temperature": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "throttled": _throttles,
    "ecc_corrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": _ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}
