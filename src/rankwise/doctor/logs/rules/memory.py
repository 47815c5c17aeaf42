"""Saying more exactly why a GPU or a node ran out of memory. The advice depends on that."""

import re
from dataclasses import replace
from itertools import pairwise

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import is_at_last_step
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

SIZE = r"([\d.]{1,12}) ?(bytes|[KMGT]i?B)"
GIB_PER_UNIT = {"b": 2**-30, "K": 2**-20, "M": 2**-10, "G": 1, "T": 2**10}
# The calls that first touch a GPU, before the program has put anything on it.
FIRST_CONTACT = re.compile(r"barrier|init_process_group|set_device|setDevice|_cuda_init|mem_get_info|MemGetInfo")
HOST_MEMORY = re.compile(r"(?i)\b(?:rss|ram|(?:cpu|host)[ _]?mem\w*)(?: used| usage)?\W{1,3}(\d+\.?\d*)")

LEAK_FIX = (
    "Look for the leak, because more --mem only delays the kill. Usual places are a list or a cache that grows at "
    "each step, a loss that is kept without .item(), and a data set in Python lists, which each loader worker slowly "
    "copies. Keep such data in a memory map or a NumPy array, and use fewer workers."
)
FULL_GPU_FIX = (
    "Run nvidia-smi at the start of the job, to see what else uses the GPU. If it is your own ranks, make each call "
    "torch.cuda.set_device(local_rank) first. If not, add the node to --exclude and tell the admins."
)
LARGE_TENSOR_FIX = (
    "This one tensor is larger than the whole GPU. Check its shape at the traceback's last line, and use a smaller "
    "micro-batch or shorter sequences. If it holds a whole data set, work on it in pieces."
)
MAX_MESSAGE_LINES = 6  # a message that was pasted from a terminal may be wrapped
MIN_STEPS_FOR_LEAK = 200
MIN_READINGS_FOR_LEAK = 3
MIN_GROWTH_FOR_LEAK = 1.3


def describe_gpu_memory(
    finding: Finding, errors: list[LogLine], from_fault: list[LogLine], attempt: LogAttempt
) -> Finding:
    """Add the sizes in PyTorch's out-of-memory message, and check who held the memory.

    The memory is fragmented if more is reserved and unused than both the request and a tenth of the GPU's memory.
    """
    with_sizes = [line for line in errors if "Tried to allocate" in line.message]
    if not with_sizes:
        return _describe_full_gpu(finding, errors[0], attempt)
    error = with_sizes[0]
    start = from_fault.index(error)
    text = " ".join(line.message.strip() for line in from_fault[start : start + MAX_MESSAGE_LINES])

    requested = _find_gib(text, f"Tried to allocate {SIZE}")
    capacity = _find_gib(text, f"total capaci?ty of {SIZE}", f"{SIZE} total capacity")
    unused = _find_unused_gib(text)
    if requested is None or capacity is None or unused is None:
        return finding

    cause = CauseId.CUDA_OOM
    if unused > max(requested, capacity / 10):
        cause = CauseId.CUDA_FRAGMENTATION
    summary = (
        f"{CAUSES[cause].summary} The program asked for {requested:.2f} GiB. "
        f"Of the GPU's {capacity:.2f} GiB, {unused:.2f} GiB were reserved but unused."
    )
    finding = replace(finding, cause=cause, evidence=[error], summary=summary)

    if requested > capacity:
        return replace(finding, fix=LARGE_TENSOR_FIX)
    allocated = _find_gib(text, f"{SIZE} is allocated by PyTorch", f"{SIZE} already allocated")
    if allocated is not None and allocated + unused + requested < capacity / 2:
        summary += f" This process had only {allocated:.2f} GiB, so other processes held most of the memory."
        return replace(finding, summary=summary, fix=FULL_GPU_FIX)
    return finding


def describe_host_memory(finding: Finding, attempt: LogAttempt) -> Finding:
    """Call it a leak if the logged memory grew, or if the job had taken many steps with the memory that it had."""
    summary = CAUSES[CauseId.HOST_OOM].summary
    growth = _find_growth(attempt)
    if growth:
        summary += " Its memory grew steadily while it ran, so it has a leak."
        return replace(finding, evidence=growth + finding.evidence, summary=summary, fix=LEAK_FIX)

    steps = max((entry.step or 0 for entry in attempt.progress), default=0)
    has_begun_other_work = any(line.kind is Sign.BUSY for line in attempt.end)
    if steps < MIN_STEPS_FOR_LEAK or has_begun_other_work or is_at_last_step(attempt.progress):
        return finding
    summary += f" It had reached step {steps}, so its memory probably grew while it trained. That is a leak."
    return replace(finding, evidence=attempt.last_step_line() + finding.evidence, summary=summary, fix=LEAK_FIX)


def _find_growth(attempt: LogAttempt) -> list[LogLine]:
    """Return the first and the last line that give the CPU memory, if it grew between them and never fell."""
    lines: list[LogLine] = []
    readings = []
    for line in attempt.lines:
        match = HOST_MEMORY.search(line.message)
        if match and line.kind is Sign.PLAIN and (not lines or line.template == lines[0].template):
            lines.append(line)
            readings.append(float(match[1]))
    if len(readings) < MIN_READINGS_FOR_LEAK or readings[-1] <= MIN_GROWTH_FOR_LEAK * readings[0]:
        return []
    if any(later < earlier for earlier, later in pairwise(readings)):
        return []
    return [lines[0], lines[-1]]


def _describe_full_gpu(finding: Finding, error: LogLine, attempt: LogAttempt) -> Finding:
    """Doubt the error if it came when the program first touched the GPU. A smaller batch would not help then."""
    innermost_frames = " ".join(error.frames[-4:])
    if attempt.progress or not FIRST_CONTACT.search(innermost_frames):
        return finding
    summary = "The GPU was full or faulty before the program had put anything on it."
    suspects = [CauseId.GPU_HARDWARE, CauseId.DUPLICATE_GPU]
    return replace(finding, cause=CauseId.UNKNOWN, summary=summary, fix=FULL_GPU_FIX, suspects=suspects)


def _find_unused_gib(text: str) -> float | None:
    """Return the memory that was reserved but unused. Versions of PyTorch report it in different ways."""
    reserved = _find_gib(text, f"{SIZE} reserved in total")
    allocated = _find_gib(text, f"{SIZE} already allocated")
    if reserved is not None and allocated is not None:
        return reserved - allocated
    return _find_gib(text, f"{SIZE} is reserved by PyTorch but unallocated", f"{SIZE} cached")


def _find_gib(text: str, *patterns: str) -> float | None:
    """Return the size, in GiB, that the first matching pattern finds."""
    for pattern in patterns:
        match = re.search(pattern, text)
        if match is None:
            continue
        number, unit = match.groups()
        if re.fullmatch(r"\d+\.?\d*", number):
            return float(number) * GIB_PER_UNIT[unit[0]]
    return None
