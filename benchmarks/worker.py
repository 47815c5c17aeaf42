"""One contender of `step.py` in a process of its own, so that its peak memory is its own."""

import faulthandler
import gc
import importlib
import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
from contenders import CONTENDERS, build_step, model_module

from rankwise.config import Config
from rankwise.core import device as devices
from rankwise.core import processes
from rankwise.model.shape import Shape

WARM_UP_STEPS = 2
EXIT_SECONDS = 20  # after which a contender is killed


@dataclass
class Result:
    """What was measured of one contender."""

    speeds: list[float] = field(default_factory=list)  # tokens per second, in each round
    loss: float | None = None  # of the last step
    tensor_bytes: int = 0
    held_bytes: int = 0
    out_of_memory: bool = False
    crash: str | None = None  # how its process ended

    @property
    def complete(self) -> bool:
        return not self.out_of_memory and self.crash is None


class Worker:
    """The parent's side. A contender that fails drops out, and its result says why."""

    def __init__(self, name: str, config: Config, shape: Shape) -> None:
        self.result = Result()
        self._tokens_per_step = config.tokens_per_step
        spawn = multiprocessing.get_context("spawn")
        self._line, theirs = spawn.Pipe()
        self._process = spawn.Process(target=serve, args=(name, config, shape, theirs))
        self._process.start()
        theirs.close()

    def warm_up(self) -> None:
        self._ask(WARM_UP_STEPS)

    def take_turn(self, steps: int) -> None:
        if answer := self._ask(steps):
            seconds, self.result.loss = answer
            self.result.speeds.append(steps * self._tokens_per_step / seconds)

    def measure_memory(self) -> None:
        if answer := self._ask(0):
            self.result.tensor_bytes, self.result.held_bytes = answer

    def close(self) -> None:
        self._line.close()
        self._process.join(EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    def _ask(self, steps: int) -> Any:
        if not self.result.complete:
            return None
        try:
            self._line.send(steps)
            answer = self._line.recv()
        except (EOFError, OSError):
            self._process.join()
            self.result.crash = processes.describe_death("It", self._process.exitcode)
            return None
        if answer is None:
            self.result.out_of_memory = True
            self.close()
        return answer


def serve(name: str, config: Config, shape: Shape, line: Connection) -> None:
    """Answer a count of steps with their seconds and loss, and 0 with the memory used. None means out of memory."""
    faulthandler.enable()
    devices.tune_allocators()
    device = devices.claim(config.train.device, 0)
    # The libraries' own code is left out of the peak: ours is the smallest, which would flatter it.
    importlib.import_module(model_module(CONTENDERS[name], shape))
    baseline = psutil.Process().memory_info().rss
    random = np.random.default_rng(0)
    size = (config.train.batch // config.train.micro_batch, config.train.micro_batch, config.data.seq_len + 1)

    try:
        count = line.recv()
        step = build_step(CONTENDERS[name], config, shape, device)

        def next_step() -> torch.Tensor:
            return step(random.integers(shape.vocab, size=size))

        line.send(time_steps(next_step, count))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()  # the compiler tries kernels out on tensors of its own
        while count := line.recv():
            line.send(time_steps(next_step, count))
    except torch.OutOfMemoryError:
        line.send(None)
        return

    if device.type == "cuda":
        line.send((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
    else:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline
        line.send((live_tensor_bytes() + allocated_at_peak(next_step), resident))


def time_steps(next_step: Callable[[], torch.Tensor], count: int) -> tuple[float, float]:
    """Return the seconds that `count` steps take, and the last one's loss."""
    start = time.perf_counter()
    losses = [next_step() for _ in range(count)]
    last_loss = float(losses[-1])  # which waits for the device
    return time.perf_counter() - start, last_loss


def live_tensor_bytes() -> int:
    """Count the CPU tensors that stay between steps: weights, optimizer state, and any gradients that are kept."""
    gc.unfreeze()
    gc.collect()
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = [each for each in gc.get_objects() if type(each) in plain and each.is_cpu]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def allocated_at_peak(work: Callable[[], object]) -> int:
    """Return the most bytes of new CPU tensors that `work` has at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
