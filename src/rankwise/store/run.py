"""The folder of a training run, or of a third-party job under `watch` or `submit`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.store.checkpoints import Checkpoint, Checkpoints, SharedCheck
from rankwise.store.events import CheckpointEvent
from rankwise.store.scores import ScoresFile
from rankwise.store.single_job import SingleJobFolder
from rankwise.store.task import TaskFolder, TaskOwner
from rankwise.verdict import Verdict

if TYPE_CHECKING:
    from rankwise.store.run_manifest import RunManifest

WATCH_FORMAT = 1
SWEEP_FILE = "sweep.json"
SCORING = "scoring"  # the task that scores the checkpoints on eval.tasks


class RunFolder(SingleJobFolder, TaskOwner):
    worker = "rankwise.evaluation.scorer"
    unit = "checkpoints"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.manifest_file = path / "run.json"
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.parent_metrics_file = path / "parent-metrics.jsonl"  # what was logged before a branch forked
        self.scores_file = path / "scores.jsonl"
        self.tokenizer = path / "tokenizer"
        self.inherited_file = path / "inherited.json"  # the settings of the model in model.init_from
        self.parent_copy = path / "parent-run"  # of the run in model.init_from, for as long as it is needed
        self.base_link = path / "base"  # to the Hugging Face folder of a LoRA run's frozen model
        self.code = path / "code"  # the run's own copy of the user's code
        self.trial_file = path / "trial.json"  # what a small step with that code has shown
        self.watch_file = path / "watch.json"  # a third-party job has this in place of run.json
        self.checkpoints = Checkpoints(path / "checkpoints", self.manifest_file)
        self.scores = ScoresFile(self.scores_file)

    def is_training_run(self) -> bool:
        return self.manifest_file.is_file() or self.checkpoints.describe_run() is not None

    def is_job(self) -> bool:
        # Other tools write a run.json too.
        if self.attempts_file.is_file():
            return self.is_training_run() or self.watch_file.is_file()
        return self.has_checkpoint() and self.is_training_run()

    def has_checkpoint(self) -> bool:
        """Tell whether there is a checkpoint in rankwise's layout. Other tools have folders of the same names."""
        return any(self.checkpoints.folder.glob("step-*/rank-00000.safetensors"))

    def is_running(self) -> bool:
        # Our own training holds the lock. A third-party job does not.
        return super().is_running() if self.is_training_run() else self.has_watcher()

    def children(self) -> Sequence[TaskFolder]:
        return [self.scoring] if self.scoring.is_job() else []

    @property
    def scoring(self) -> TaskFolder:
        return self.task(SCORING)

    def task(self, key: str) -> TaskFolder:
        return TaskFolder(self, key, name=key, script=self.path / f"{key}.sbatch")

    def on_task_failed(self, verdict: Verdict) -> None:
        unscored = self.unscored()
        if unscored:
            newest_step, _ = unscored[0]
            self.scores.add_failure(newest_step, f"{verdict.summary} The output is in {self.scoring.log}.")

    def saved_steps(self) -> list[int]:
        return self.checkpoints.steps()

    def has_progress(self) -> bool:
        """Tell whether the run has saved or logged a step."""
        if not self.is_training_run():
            return False
        return bool(self.checkpoints.steps()) or any(files.read_jsonl(self.metrics_file))

    def newest_checkpoint(self, *, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint | None:
        """Return the newest complete checkpoint, or None if the run has never saved one.

        If checkpoints were saved and are gone, this raises: a purged or unmounted folder must not restart the run.
        """
        checkpoint = self.checkpoints.newest(thorough=thorough, shared=shared)
        if checkpoint:
            return checkpoint
        saves = [event for event in self.events() if isinstance(event, CheckpointEvent)]
        if saves:
            raise UserError(
                f"{self.path} saved step {saves[-1].step}, but {self.checkpoints.folder} holds no checkpoint now. "
                "Mount or restore it, or give another --out to train again from step 0."
            )
        return None

    def refuse_if_foreign(self) -> None:
        """Refuse a folder in which a new run would overwrite another program's files. Other files may stay."""
        ours = (self.config_file, self.metrics_file, self.scores_file, self.attempts_file, self.tokenizer)
        of_source = (self.inherited_file, self.parent_copy)
        taken = [path.name for path in (*ours, *of_source, self.checkpoints.folder) if path.exists()]
        if (self.path / SWEEP_FILE).is_file() and not self.is_training_run():
            raise UserError(f"{self.path} is a sweep. Give the run a folder of its own, or name one of the trials.")
        if taken and not self.is_training_run():
            raise UserError(
                f"{self.path} is not a rankwise run of `train`, but it holds {', '.join(taken)}. Give another --out."
            )

    def manifest(self) -> "RunManifest":
        """Read run.json, or a checkpoint's copy if the file is lost."""
        from rankwise.store.run_manifest import parse_manifest  # importing pydantic would slow down `status`

        content = self.checkpoints.describe_run()
        if content is not None:
            return parse_manifest(content, self.manifest_file)
        if self.config_file.is_file() and self.has_checkpoint():
            command = shlex.join(["rankwise", "train", "--out", str(self.path)])
            raise UserError(f"{self.manifest_file} is lost or damaged. `{command}` makes it again from config.toml.")
        if self.manifest_file.is_file():
            files.read_json(self.manifest_file)  # this says what is wrong with it
        raise UserError(f"{self.path} is not a run: it has no run.json. Give the --out folder of `rankwise train`.")

    def record_program(self, command: Sequence[str]) -> None:
        """Store the name of a third-party program. Its arguments are left out, since they may hold a secret."""
        files.write_json(self.watch_file, {"format": WATCH_FORMAT, "program": Path(command[0]).name})

    def program(self) -> str | None:
        """Return the name of the third-party program."""
        return files.read_manifest(self.watch_file, WATCH_FORMAT).get("program")

    def metrics(self) -> list[dict[str, Any]]:
        return list(files.read_jsonl(self.metrics_file))

    def unscored(self) -> list[tuple[int, str]]:
        """Return each pair of a checkpoint's step and an entry of eval.tasks that has no score, the newest first."""
        return self.scores.missing(self.checkpoints.steps(), self.manifest().config.eval.tasks or ())

    def roll_back(self, step: int) -> None:
        """Forget all that came after `step`, so that each step is recorded once."""
        self.checkpoints.roll_back(step)
        self.scores.roll_back(step)
        rows = (row for row in files.read_jsonl(self.metrics_file) if row.get("step", 0) <= step)
        files.write_atomic(self.metrics_file, b"".join(orjson.dumps(row) + b"\n" for row in rows))
