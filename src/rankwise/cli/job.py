"""`rankwise _job ROLE`: the hidden command of a job's own processes. jobs/roles.py names the roles."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from rankwise.jobs import roles


def main(words: Sequence[str]) -> int:
    if words and words[0] == roles.RANK:
        from rankwise.jobs.rank_variables import run_with_variables

        run_with_variables(int(words[1]), words[2:])
    args = _make_parser().parse_args(words)
    return args.run(args)


def _make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog=f"rankwise {roles.COMMAND}")
    subparsers = parser.add_subparsers(required=True)

    driver = subparsers.add_parser(roles.DRIVER)
    driver.set_defaults(run=_drive)
    driver.add_argument("--out", type=Path, required=True)
    driver.add_argument("--task", help="the key of a task of the job in --out")
    driver.add_argument("--attempts", type=int, help="the most attempts of a third-party job")
    driver.add_argument("--rendezvous-host")
    driver.add_argument("--hub-cache", help="use this Hugging Face cache, offline")
    driver.add_argument("--submission", help="marks the scripts of one submission, so that a job knows its folder")
    driver.add_argument("command", nargs="+")

    check = subparsers.add_parser(roles.CHECK)
    check.set_defaults(run=_check_site)
    check.add_argument("--out", type=Path, required=True)
    check.add_argument("--elapsed", type=float, required=True, help="the seconds that the set-up lines took")
    check.add_argument("--rendezvous-host")
    check.add_argument("--gpu-bytes", type=int)
    check.add_argument("command", nargs="+")

    for role, run in ((roles.TASK, _supervise), (roles.WORK, _work)):
        task = subparsers.add_parser(role)
        task.set_defaults(run=run)
        task.add_argument("--out", type=Path, required=True)
        task.add_argument("--task", required=True)
        task.add_argument("--stall-after", type=float)
    return parser


def _drive(args: Namespace) -> int:
    from rankwise.jobs.batch_step import drive
    from rankwise.jobs.slurm_driver import DriverOptions

    options = DriverOptions(args.command, args.attempts, args.rendezvous_host, args.hub_cache, args.submission)
    return drive(args.out, args.task, options)


def _check_site(args: Namespace) -> int:
    from rankwise.sitecheck.leader import lead

    lead(args.out, args.command, args.elapsed, args.rendezvous_host, args.gpu_bytes)
    return 0


def _supervise(args: Namespace) -> int:
    from rankwise.jobs.task_supervisor import supervise_task
    from rankwise.store.kinds import open_task
    from rankwise.watch.options import STALL_SECONDS, WatchOptions

    supervise_task(open_task(args.out, args.task), WatchOptions(stall_after=args.stall_after or STALL_SECONDS))
    return 0


def _work(args: Namespace) -> int:
    from rankwise.jobs.task import work
    from rankwise.store.kinds import open_task

    end = work(open_task(args.out, args.task))
    return 1 if end.verdict else 0
