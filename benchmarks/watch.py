"""What `rankwise watch` costs a job: python benchmarks/watch.py [ROUNDS]

The same DDP job runs twice, once under watch. The two take turns of a few seconds, each frozen with all its processes
while the other runs, so that both see the same machine. The ranks fill every core, so the watcher has none to itself.
"""

import os
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rankwise.watch.telemetry import MAX_INTERVAL_SECONDS

RANKS, TURN_SECONDS, WARM_UP_TURNS = min(os.cpu_count() or 1, 4), 2, 10


def job(tally: Path) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    layers = [module for _ in range(4) for module in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(4096, 256)
    with tally.open("ab", buffering=0) as steps:
        while True:
            for batch in torch.utils.data.DataLoader(data, batch_size=256):
                (model(batch) - batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                steps.write(b".")


class Side:
    def __init__(self, tally: Path, *wrapper: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}", f"--nproc-per-node={RANKS}"]
        command = [*wrapper, sys.executable, "-m", "torch.distributed.run", *place, __file__, "--job", str(tally)]
        self.top = psutil.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})
        self.tally = tally
        while not tally.exists() or not tally.stat().st_size:
            assert self.top.poll() is None, f"{command} failed"
            time.sleep(0.1)
        self.processes = [self.top, *self.top.children(recursive=True)]
        self.each("suspend")

    def each(self, action: str) -> None:
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def turn(self) -> float:
        before, started = self.tally.stat().st_size, time.perf_counter()
        self.each("resume")
        time.sleep(TURN_SECONDS)
        assert self.top.poll() is None, "the job has ended"
        self.each("suspend")
        return (self.tally.stat().st_size - before) / RANKS / (time.perf_counter() - started)

    def cpu(self) -> tuple[float, float]:
        """Seconds used by the watcher, and by all processes."""
        used = [sum(process.cpu_times()[:2]) for process in self.processes]
        return used[0], sum(used)


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, sides = Path(name), []
        for wrapper in ([], [sys.executable, "-m", "rankwise", "watch", "--out", name, "--"]):
            sides.append(Side(folder / f"steps-{len(sides)}", *wrapper))
            stack.callback(sides[-1].top.wait)
            stack.callback(sides[-1].each, "kill")
        plain, watched = sides
        for side in sides * WARM_UP_TURNS:
            side.turn()
        before, speeds = watched.cpu(), []
        for number in range(rounds):
            turns = {side: side.turn() for side in (sides if number % 2 else sides[::-1])}
            speeds.append((turns[plain], turns[watched]))
        own, everyone = (after - earlier for after, earlier in zip(watched.cpu(), before, strict=True))
        row = max(map(len, (folder / "ranks/rank-0.jsonl").read_bytes().splitlines(keepends=True)))
    ratios = [ours / theirs for theirs, ours in speeds]
    error = statistics.stdev(ratios) / rounds**0.5
    print(f"{RANKS} ranks, {statistics.mean(speed for speed, _ in speeds):.0f} steps/s without watch")
    print(f"watched / plain: mean {statistics.mean(ratios):.3f} +- {error:.3f}, median {statistics.median(ratios):.3f}")
    print(f"the watcher's own process: {own / everyone:.2%} of the job's CPU time")
    print(f"telemetry: {row} bytes a row, {row * 7 * 86400 / MAX_INTERVAL_SECONDS / 1e6:.0f} MB a rank in a week")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 22)
