"""Sharing the seeds among workers, until enough faults have fired."""

import atexit
import gc
import importlib
import os
import pkgutil
import re
import resource
import signal
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import rankwise
from benchmarks.faults import forking, plan, results
from benchmarks.faults.worker import Worker

LIBRARIES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "rich.progress", "jinja2.sandbox")
NOT_PRELOADED = re.compile(
    r"__main__|\.cluster\b|\.evaluation\.|\.templates\.|_kernels|\.scoring$|\.custom\.hf|\.arrow$"
)
# Only lens fits and LoRA need these. A few cases are done sooner without them.
TRANSFORMERS = (
    "transformers.models.olmo2.modeling_olmo2",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
MAX_SEEDS = 10**6


def run_campaign(arguments: Namespace, scratch: Path) -> int:
    """Run the cases that the file of results lacks, print the summary, and return the exit status."""
    statuses = []
    if arguments.faults:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # under `&` or nohup, the jobs would ignore these
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        _preload(LIBRARIES if arguments.seeds else LIBRARIES + TRANSFORMERS)
        os.environ["PYTHONPATH"] = str(Path(__file__).with_name("startup"))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        workers = [_fork_worker(arguments, scratch, number) for number in range(arguments.workers)]
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the workers
        statuses = [os.waitpid(worker, 0)[1] for worker in workers]
    rows = results.read(arguments.results)
    print(results.summarize(rows))
    return int(any(statuses) or any(row.problems for row in rows.values()))


def _preload(libraries: tuple[str, ...]) -> None:
    """Import what the jobs would, so that their forked processes need not."""
    ours = [module.name for module in pkgutil.walk_packages(rankwise.__path__, "rankwise.")]
    for name in (*libraries, *ours):
        if not NOT_PRELOADED.search(name):
            importlib.import_module(name)
    gc.freeze()


def _fork_worker(arguments: Namespace, scratch: Path, number: int) -> int:
    pid = os.fork()
    if pid:
        return pid
    atexit._clear()  # or each of the jobs' processes would tidy up after our imports
    status = 1
    try:
        with suppress(KeyboardInterrupt), ExitStack() as cleanup:
            _work(Worker(scratch / f"worker-{number}", cleanup), arguments, scratch)
            status = 0
    except BaseException:
        traceback.print_exc()
    os._exit(status)


def _work(worker: Worker, arguments: Namespace, scratch: Path) -> None:
    for seed in arguments.seeds or _missing_seeds(arguments):
        try:
            (scratch / f"seed-{seed}").touch(exist_ok=False)
        except FileExistsError:  # another worker has taken it
            continue
        variables = {}
        if arguments.fresh:
            variables[forking.FRESH] = "1"
        if arguments.bug and seed in (arguments.bug_seeds or [seed]):
            variables["FAULTS_BUG"] = arguments.bug
        row = worker.run(seed, variables, arguments.results.with_suffix(".failed"))
        results.append(arguments.results, row)
        print(results.describe(row), flush=True)


def _missing_seeds(arguments: Namespace) -> Iterator[int]:
    for seed in range(1, MAX_SEEDS):
        if re.search(arguments.only, plan.choose_workload(seed)):
            rows = results.read(arguments.results)
            if results.count_faults(rows) >= arguments.faults:
                return
            if seed not in rows:
                yield seed
