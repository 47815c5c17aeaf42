"""The flags and the output that all commands with --site share."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

from rankwise import api
from rankwise.cli.options import SITE_HELP
from rankwise.core.console import log
from rankwise.core.exit_status import FAILED, INTERRUPTED, note_work_began
from rankwise.errors import UserError


def add_queueing(parser: ArgumentParser, *, required: bool = False) -> None:
    """Add --site and the flags that go with it."""
    group = parser.add_argument_group("on a Slurm cluster")
    group.add_argument("--site", required=required, help=SITE_HELP)
    group.add_argument("--time", help="each job's time limit, as in 12:00:00 or 48h (default: the site's max_time)")
    group.add_argument("--dry-run", action="store_true", help="check and print the sbatch script, but write nothing")
    group.add_argument("--wait", action="store_true", help="follow the job until it has ended")


def queueing(args: Namespace) -> api.Queueing | None:
    """Collect the flags of `add_queueing`. Return None for local work, which has no --site."""
    if args.site is not None:
        return api.Queueing(args.site, time=args.time, dry_run=args.dry_run)
    for flag, value in (("--time", args.time), ("--dry-run", args.dry_run), ("--wait", args.wait)):
        if value:
            raise UserError(f"{flag} is for a Slurm job. Add --site, or leave {flag} out.")
    return None


def follow_submission(
    args: Namespace, *, out: str, scripts: Sequence[str], jobs: str | None, hint: str, print_result: Callable[[], int]
) -> int:
    """Say what was queued, wait for it if the user gave --wait, and return the exit status.

    `jobs` names what was queued, as in "job 12". It is None if there was nothing to queue.
    `hint` tells a user who does not wait where to look. `print_result` waits until the work has ended, prints its
    result and returns the exit status.
    """
    if args.dry_run:
        if any(scripts):
            print("\n".join(scripts), end="")
        else:
            print(f"{out}: nothing to queue")
        return 0

    if jobs:
        note_work_began()
        print(f"{out}: queued as {jobs}", flush=True)
        if not args.wait:
            log.info(hint)
            return 0
    try:
        return print_result()
    except KeyboardInterrupt:
        log.info(f"\nThe job is still queued or running. To end it, run `rankwise stop {shlex.quote(str(out))}`.")
        return INTERRUPTED


def follow_run(args: Namespace, submitted: api.Submitted) -> int:
    """Call `follow_submission` for a training run or a third-party job."""
    out = args.out
    job_id = submitted.job_id

    def print_result() -> int:
        if job_id is None:
            print(f"{out}: finished")
            return 0
        status = api.wait(out)
        line = f"{out}: {status.state}"
        if status.step is not None:
            line += f" at step {status.step}"
        if status.reason:
            line += f" ({status.reason})"
        print(line)
        return FAILED if status.state == "failed" else 0

    return follow_submission(
        args,
        out=out,
        scripts=[submitted.script],
        jobs=name_job(submitted),
        hint=f"The job's log is {out}/logs/slurm-{job_id}.log. `rankwise status` shows its progress.",
        print_result=print_result,
    )


def name_job(submitted: api.Submitted) -> str | None:
    """Return the `jobs` argument of `follow_submission` for one job."""
    if submitted.job_id is None:
        return None
    return f"job {submitted.job_id}"
