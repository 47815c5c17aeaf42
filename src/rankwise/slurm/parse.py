"""Slurm's spellings of times, sizes and node lists."""

import math
import re

TIME_SPELLINGS = (  # each has groups for days, hours, minutes and seconds
    r"()()(\d+)(?::(\d+))?",
    r"()(\d+):(\d+):(\d+)",
    r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?",
    r"(?=.)(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?",
)


def expand(node_list: str) -> list[str]:
    """`gcn[08-09],a` as gcn08, gcn09, a, in Slurm's order."""
    names = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^]]*\])+", node_list):
        if not (group := re.search(r"\[([0-9,-]+)\]", entry)):
            names.append(entry)
            continue
        for span in group[1].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                names += expand(f"{entry[: group.start()]}{number:0{len(first)}}{entry[group.end() :]}")
    return names


def parse_time(text: str) -> int:
    """Seconds, from any of sbatch's six spellings, where a bare number is minutes, or from one such as 1d12h."""
    text = text.strip().lower()
    for spelling in TIME_SPELLINGS:
        if found := re.fullmatch(spelling, text, re.ASCII):
            return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    raise ValueError("should be a time such as 90 (minutes), 12:00:00, 2-00:00:00 or 48h")


def format_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def parse_memory(text: str) -> int:
    """MiB. As in Slurm, G, GB and GiB are the same, and a bare number is MiB."""
    if not (found := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(?:I?B)?)?", text.strip().upper())):
        raise ValueError("should be a size such as 120G or 4000M")
    return math.ceil(float(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1))


def format_memory(mib: int) -> str:
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
