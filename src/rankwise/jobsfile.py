"""The file that names the Slurm jobs at work on a folder: an array, and then its merge."""

from contextlib import suppress
from pathlib import Path

from rankwise import files

FORMAT = 1


def write_jobs(path: Path, job_ids: list[str]) -> None:
    files.write_json(path, {"format": FORMAT, "jobs": job_ids, "folder": str(path.parent.resolve())})


def read_jobs(path: Path) -> list[str]:
    """None in a copy of the folder, since the jobs are the original's."""
    try:
        content = files.read_manifest(path, FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return []
    with suppress(OSError, KeyError):
        if not path.parent.samefile(content["folder"]):
            return []
    return content.get("jobs", [])
