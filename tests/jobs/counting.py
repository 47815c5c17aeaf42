"""A new kind of job, made as docs/architecture.md says: each task counts the words of one file."""

from rankwise.core import files
from rankwise.store.array_job import ArrayFolder


class CountFolder(ArrayFolder):
    kind = "count"
    activity = "Counting"
    unit = "files"
    worker = __name__

    def is_job(self):
        return (self.path / "text-0").exists()

    def is_finished(self):
        return (self.path / "total").exists()


def run_task(task):
    folder = task.job_path
    if task.index is None:
        files.write_atomic(folder / "total", str(sum(int(path.read_text()) for path in folder.glob("count-*"))))
        return
    words = (folder / f"text-{task.index}").read_text().split()
    files.write_atomic(folder / f"count-{task.index}", str(len(words)))
    task.saved(1)
