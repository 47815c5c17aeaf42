"""The flags and the output that all commands with --site share."""

from argparse import ArgumentParser, Namespace

from rankwise import api
from rankwise.core.console import log
from rankwise.errors import UserError


def add_queueing(parser: ArgumentParser, *, required: bool = False) -> None:
    group = parser.add_argument_group("on a Slurm cluster")
    group.add_argument("--site", required=required, help="a site file, or snellius-h100 or snellius-a100")
    group.add_argument("--time", help="each job's time limit, as in 12:00:00 or 48h (default: the site's max_time)")
    group.add_argument("--dry-run", action="store_true", help="check, print the sbatch script, and write nothing")
    group.add_argument("--wait", action="store_true", help="follow the job until it has ended")


def queueing(args: Namespace) -> api.Queueing | None:
    if args.site is None:
        if given := [flag for flag in ("time", "dry_run", "wait") if getattr(args, flag)]:
            raise UserError(f"--{given[0].replace('_', '-')} is for a Slurm job. Add --site, or leave it out.")
        return None
    return api.Queueing(args.site, time=args.time, dry_run=args.dry_run)


def report(args: Namespace, sent: api.Submitted) -> int:
    if args.dry_run:
        print(sent.script, end="")
        return 0
    if sent.job_id is None:
        print(f"{args.out}: finished")
        return 0
    print(f"{args.out}: queued as job {sent.job_id}", flush=True)
    if not args.wait:
        log.info(f"Its log is {args.out}/logs/slurm-{sent.job_id}.log, and `rankwise status` shows where it stands.")
        return 0
    try:
        status = api.wait(args.out)
    except KeyboardInterrupt:
        log.info("\nThe job goes on. `rankwise stop` ends it.")
        return 130
    at = "" if status.step is None else f" at step {status.step}"
    print(f"{args.out}: {status.state}{at}{f' ({status.reason})' * bool(status.reason)}")
    return int(status.state == "failed")
