"""A process that runs cases one after another, in a folder of its own."""

import os
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.faults import forking, plan, workloads
from benchmarks.faults.case import Case, Problem, Undisturbed, make_folder, rankwise
from benchmarks.faults.results import Row
from benchmarks.faults.workloads import WORKLOADS
from tests import slurm_versions
from tests.slurm import Cluster


class Worker:
    """It makes the inputs, the cluster and each undisturbed job once. `cleanup` stops the cluster."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._cluster: Cluster | None = None
        self._undisturbed: dict[str, Undisturbed] = {}
        folder.mkdir()
        forking.start_server(keep_adopting=True)
        workloads.make_inputs(folder / "inputs", self._run_for_input)

    def run(self, seed: int, variables: dict[str, str], failures: Path) -> Row:
        """Run a seed's case with some more variables. If it fails, keep its files in a folder in `failures`."""
        start, start_cpu = time.monotonic(), _cpu_seconds()
        name = plan.choose_workload(seed)
        undisturbed = self._find_undisturbed(name)
        shutil.rmtree(self._folder / "undisturbed", ignore_errors=True)
        shutil.copytree(undisturbed.folder, self._folder / "undisturbed", symlinks=True)
        case = self._make_case(name, plan.choose_faults(seed, WORKLOADS[name], undisturbed.calls), variables)
        try:
            case.compare(case.run(), undisturbed.result)
        except Problem as error:
            case.problems.append(str(error))
        problems = list(dict.fromkeys(case.problems))
        if problems:
            kept = failures / f"seed-{seed}"
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(self._folder / "case", kept, symlinks=True)
            (kept / "transcript.txt").write_text("\n".join([*case.transcript, *problems]))
        strikes = [[strike.fault.kind, strike.call, strike.detail] for strike in case.injector.strikes]
        return Row(
            seed,
            name,
            strikes,
            problems,
            case.is_exact,
            round(time.monotonic() - start, 1),
            round(_cpu_seconds() - start_cpu, 1),
        )

    def _run_for_input(self, command: str) -> None:
        ended = rankwise(command, self._folder, dict(os.environ))
        if ended.status != 0:
            raise RuntimeError(f"rankwise {command} failed:\n{ended.output}")

    def _find_undisturbed(self, name: str) -> Undisturbed:
        if name not in self._undisturbed:
            case = self._make_case(name, [], {})
            try:
                result = case.run()
            except Problem as error:
                case.problems.append(str(error))
            if case.problems:
                raise RuntimeError("\n".join([f"The undisturbed job {name} failed.", *case.transcript, *case.problems]))
            folder = case.injector.out.rename(self._folder / f"undisturbed-{name}")
            self._undisturbed[name] = Undisturbed(result, case.injector.calls, folder)
        return self._undisturbed[name]

    def _make_case(self, name: str, faults: list[plan.Fault], variables: dict[str, str]) -> Case:
        workload = WORKLOADS[name]
        cluster = self._start_cluster() if workload.is_on_slurm else None
        folder = make_folder(self._folder / "case", self._folder / "inputs")
        return Case(folder, workload, faults, cluster, os.environ | variables)

    def _start_cluster(self) -> Cluster:
        if self._cluster is None:
            self._cluster = self._cleanup.enter_context(Cluster())
            os.environ.update(self._cluster.env, PATH=slurm_versions.path_with(self._cluster.version))
        return self._cluster


def _cpu_seconds() -> float:
    """Add up the CPU time of this process and of all its descendants, living or ended."""
    ours = psutil.Process()
    total = 0.0
    for process in [ours, *ours.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
