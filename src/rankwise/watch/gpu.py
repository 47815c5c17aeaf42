"""Reading the GPU of each rank through NVML, NVIDIA's monitoring library.

NVML numbers the GPUs differently from CUDA, so a GPU is found by the UUID that its rank reports.

A call about a faulty GPU can block forever, at the very moment when the job hangs. So each call runs in its own thread.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pynvml

from rankwise.core.console import log
from rankwise.errors import ignore
from rankwise.watch.ranks import RankState

POWER_CAP = "power-cap"  # this is usual at full load, so it gets no warning
# The bits of nvmlClocksEventReasons. Those for an idle GPU and for configured clocks are no slowdown.
THROTTLE_REASONS = {
    0x4: POWER_CAP,
    0x8: "hardware-slowdown",
    0x20: "thermal",
    0x40: "hardware-thermal",
    0x80: "power-brake",
}
THROTTLED_SAMPLES = 10  # in a row, before a warning
ANSWER_SECONDS = 0.2  # the watcher waits this long for a call; a later answer goes into the next sample
SILENT_SECONDS = 60  # without an answer, before a warning

T = TypeVar("T")
GpuMetrics = dict[str, Any]  # the value of "gpu" in a row of the telemetry


class _BackgroundCall(Generic[T]):
    """Calls a function in a thread. The thread is a daemon, so a call that never returns cannot delay our exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.result: T | None = None
        self.started_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()
        self._thread.join(ANSWER_SECONDS)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def _run(self, function: Callable[[], T]) -> None:
        self.result = function()


class GpuMonitor:
    """Reads the metrics of the GPUs on this node, and notices their faults."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}  # by subject; the watcher takes them out
        self.faults: dict[int, str] = {}  # by rank
        self._initial_ecc_errors: dict[str, int] = {}  # by UUID
        self._throttled_samples: Counter[int] = Counter()  # by rank
        self._calls: dict[int, _BackgroundCall[GpuMetrics]] = {}  # by rank, until their answer has been taken
        self._startup = _BackgroundCall(_start_nvml)

    @property
    def problem(self) -> str | None:
        """Why NVML cannot be used, once that is known."""
        return self._startup.result

    def close(self) -> None:
        """Shut NVML down, unless a call is still blocked in it."""
        if self._is_ready() and all(call.is_done for call in self._calls.values()):
            _BackgroundCall(_stop_nvml)

    def sample(self, rank: RankState) -> GpuMetrics | None:
        """Return the metrics of the rank's GPU, or None if NVML has not answered."""
        uuid = rank.gpu
        if not self._is_ready() or not uuid:
            return None
        if rank.rank not in self._calls:
            self._calls[rank.rank] = _BackgroundCall(lambda: _read_metrics(uuid))
        call = self._calls[rank.rank]
        if not call.is_done:
            if time.monotonic() - call.started_at > SILENT_SECONDS:
                self.warnings[f"silent {uuid}"] = f"NVML does not answer about {_name_gpu(rank)}"
            return None

        del self._calls[rank.rank]
        metrics = call.result
        if metrics:
            self._check_for_faults(rank, metrics)
            self._check_for_throttling(rank, metrics)
        return metrics

    def _is_ready(self) -> bool:
        return self._startup.is_done and not self.problem

    def _check_for_faults(self, rank: RankState, metrics: GpuMetrics) -> None:
        if metrics.pop("lost", False):
            self._record_fault(rank, "has fallen off the bus")
        errors = metrics.get("ecc_uncorrected", 0)
        initial_errors = self._initial_ecc_errors.setdefault(metrics["uuid"], errors)
        if errors > initial_errors:
            self._record_fault(rank, "has had an uncorrectable ECC error")

    def _check_for_throttling(self, rank: RankState, metrics: GpuMetrics) -> None:
        reasons = [reason for reason in metrics.get("throttled", ()) if reason != POWER_CAP]
        if not reasons:
            self._throttled_samples[rank.rank] = 0
            return
        self._throttled_samples[rank.rank] += 1
        if self._throttled_samples[rank.rank] >= THROTTLED_SAMPLES:
            self.warnings[f"throttled {rank.gpu}"] = f"{_name_gpu(rank)} keeps slowing down: {', '.join(reasons)}"

    def _record_fault(self, rank: RankState, what_happened: str) -> None:
        text = f"{_name_gpu(rank)} {what_happened}"
        self.faults[rank.rank] = text
        self.warnings[f"fault {rank.gpu}"] = text


def _name_gpu(rank: RankState) -> str:
    return f"rank {rank.rank}'s GPU on {rank.host} ({rank.gpu})"


def _start_nvml() -> str | None:
    """Start NVML. Return the reason if that fails."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    return None


def _stop_nvml() -> None:
    with ignore(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _read_metrics(uuid: str) -> GpuMetrics:
    """Read one GPU. A metric that it does not offer is left out."""
    metrics: GpuMetrics = {"uuid": uuid}
    for name, read in METRIC_READERS.items():
        try:
            metrics[name] = read(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        except pynvml.NVMLError as error:
            log.debug("NVML gives no %s for %s: %s", name, uuid, error)
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                metrics["lost"] = True
    return metrics


def _read_throttle_reasons(gpu: Any) -> list[str]:
    try:
        bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except pynvml.NVMLError_FunctionNotFound:  # a driver before version 535
        bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    return [name for bit, name in THROTTLE_REASONS.items() if bits & bit]


def _read_ecc_errors(gpu: Any, kind: int) -> int:
    return pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC)


METRIC_READERS: dict[str, Callable[[Any], Any]] = {
    "utilisation": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "power": lambda gpu: round(pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000, 1),  # NVML gives milliwatts
    "temperature": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "throttled": _read_throttle_reasons,
    "ecc_corrected": lambda gpu: _read_ecc_errors(gpu, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": lambda gpu: _read_ecc_errors(gpu, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
}
