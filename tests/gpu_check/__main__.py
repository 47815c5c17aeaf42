"""Check rankwise on a real GPU, and print a table of the results."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu_check.machine import find_machine
from tests.gpu_check.parts import PARTS
from tests.gpu_check.runner import GOOD_RESULTS, Workspace, keep_rank_logs, run_checks

PART_SECONDS = 540  # which leaves a minute of ten for installing and starting


def parse_arguments(words):
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="the folder for the logs and table")
    parser.add_argument("--seconds", type=int, default=PART_SECONDS, help="the time limit of each part")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has OLMo-core")
    parser.add_argument("--rehearse", action="store_true", help="run the commands without a real GPU; judge nothing")
    args = parser.parse_intermixed_args(words)
    for part in args.parts:
        if part not in PARTS:
            parser.error(f"The part {part} is unknown. Choose from: {' '.join(PARTS)}.")
    return args


def format_table(title, rows):
    lines = [title, "", "| Part | Check | Result | Figure | Target | Seconds |", "|---|---|---|---|---|---|"]
    lines += [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join(lines) + "\n"


def main(words=None):
    args = parse_arguments(words)
    machine = find_machine()
    if machine.problem and not args.rehearse:
        sys.exit(f"This check needs a working GPU, and {machine.problem}. ARGS=--rehearse only tries its commands out.")
    title = machine.describe()
    if args.rehearse:
        title += ". This is a rehearsal, and its figures prove nothing."
    args.out.mkdir(parents=True, exist_ok=True)

    rows = []
    for part in args.parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder, (args.out / f"{part}.log").open("w") as log:
            deadline = time.monotonic() + args.seconds
            workspace = Workspace(machine, args.rehearse, args.peers_python, Path(folder), log, deadline)
            for row in run_checks(part, PARTS[part], workspace):
                rows.append(row)
                (args.out / "table.md").write_text(format_table(title, rows))  # in case the job is cut short
            keep_rank_logs(workspace)

    print(f"\n{format_table(title, rows)}")
    failed = dict.fromkeys(row.part for row in rows if row.result not in GOOD_RESULTS)
    for part in failed:
        print(f"The part {part} did not pass. Its log is {args.out / part}.log.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
