"""A token folder as a job. It is kept apart from the code that reads tokens, so that `status` starts quickly."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from rankwise.store.array_job import ArrayFolder
from rankwise.verdict import CauseId

MANIFEST = "manifest.json"
UNFINISHED = "tokenize.unfinished"  # the folder that holds all work until the manifest is written
TEXT_SUFFIX = ".npy"
CHAT_SUFFIX = ".chats"  # it differs, so that no glob of token files takes chats for plain text


class TokenFolder(ArrayFolder):
    kind = "tokens"
    activity = "Tokenizing"
    worker = "rankwise.tokenize.job"
    unit = "MB"
    merge_repairs = True
    resume_advice = "Run the same command to resume from the last complete shard."
    fixes: ClassVar[Mapping[CauseId, str]] = {
        CauseId.HOST_OOM: "Ask for more memory in the site's `sbatch`, as in --mem=16G.",
        CauseId.TIME_LIMIT: "Raise --time if no shard was finished in it.",
        CauseId.RANK_STALLED: "Check the file systems of the input and of --out.",
    }

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.manifest_file = path / MANIFEST
        self.work = path / UNFINISHED
        self.stop_file = self.work / "stop-requested"
        self.attempt_file = self.work / "attempt.json"
        self.jobs_file = self.work / "jobs.json"
        self.array_script = self.work / "parts.sbatch"
        self.merge_script = self.work / "merge.sbatch"
        self.saved_folder = self.work / "saved"

    def is_job(self) -> bool:
        if self.work.is_dir():
            return True
        # Checkpoints and other tools have a manifest.json too.
        first_shards = [self.path / f"train-00000{suffix}" for suffix in (TEXT_SUFFIX, CHAT_SUFFIX)]
        return self.manifest_file.is_file() and any(shard.is_file() for shard in first_shards)

    def is_finished(self) -> bool:
        return self.manifest_file.exists()

    def is_listed(self) -> bool:
        return self.work.is_dir()  # a finished token folder is only data
