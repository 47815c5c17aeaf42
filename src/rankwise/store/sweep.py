"""A sweep's folder: sweep.json, and the rungs at which its trials compare themselves."""

import math
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from rankwise.core import files
from rankwise.core.validation import has_declared_types
from rankwise.errors import UserError
from rankwise.store.folder import JobFolder
from rankwise.store.run import SWEEP_FILE, RunFolder

FORMAT = 1
FILE = SWEEP_FILE
SEED = "train.seed"
# Each of these chooses a part of the run, and so decides which other settings have an effect.
CHOICE_KEYS = ("model.code", "model.hf_config", "model.init_from", "optim.code", "train.loss", "lora.rank")
RUNG_SHARES = (8, 4, 2)  # of a trial's steps
MIN_CANDIDATES = 3
CLEAR_GAP = 0.02  # of the best loss
Values = dict[str, Any]


@dataclass
class SweepManifest:
    base: Values = field(default_factory=dict)  # the settings that are not swept
    trials: dict[str, Values] = field(default_factory=dict)  # by folder name, each with a value for every swept key
    prune: bool = False
    recipe: str | None = None  # None in a sweep of an older version
    overrides: Values = field(default_factory=dict)  # the fixed ones
    fork: Values | None = None  # the checkpoint that the trials are branches of

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read the folder's sweep.json, if it has one."""
        if not (folder / FILE).is_file():
            return None
        content = files.read_manifest(folder / FILE, FORMAT)
        trials = content.get("trials")
        if not isinstance(trials, dict) or not all(map(_is_folder_name, trials)):
            raise UserError(f"{folder / FILE} has no proper list of trials. Restore it from a copy.")
        manifest = cls(**{each.name: content[each.name] for each in fields(cls) if each.name in content})
        if not has_declared_types(manifest):
            raise UserError(f"{folder / FILE} is damaged. Restore it from a copy.")
        return manifest

    def swept_keys(self) -> list[str]:
        return list(next(iter(self.trials.values()), {}))

    def settings_of(self, trial: str) -> Values:
        return self.base | self.trials[trial]

    def write(self, folder: Path) -> None:
        files.write_json(folder / FILE, {"format": FORMAT, **asdict(self)})


class SweepFolder(JobFolder):
    """Each trial is an ordinary run, in a folder of its own."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.script_file = path / "job.sbatch"

    def is_job(self) -> bool:
        return (self.path / FILE).is_file()

    def children(self) -> list[RunFolder]:
        manifest = SweepManifest.read(self.path) or SweepManifest()
        trials = [RunFolder(self.path / name) for name in manifest.trials]
        return [trial for trial in trials if trial.is_job()]

    def slurm_log(self, job_id: str) -> Path:
        return self.logs / f"slurm-{job_id}.log"


def _is_folder_name(name: str) -> bool:
    return name != "" and not name.startswith(".") and Path(name).name == name


def group_of(values: Values) -> str:
    """Return the name of a trial's candidate. Trials that differ only in their seed are one candidate."""
    return " ".join(f"{key}={value}" for key, value in values.items() if key != SEED)


class Rungs:
    """Asynchronous successive halving: a trial never waits, and is judged against those that have got as far."""

    def __init__(self, trial: Path, sweep: SweepManifest, steps: int, step_tokens: int, warmup: int) -> None:
        self._trial = trial
        self._sweep = sweep
        self._folder = trial.parent / ".rungs" / f"{steps}x{step_tokens}"  # only runs of one length compare
        first = sweep.fork["step"] if sweep.fork else 0  # branches differ only from there on
        rungs = {first + (steps - first) // share for share in RUNG_SHARES}
        self.steps = {step for step in rungs if step >= max(first + 1, warmup)}

    def has_lost(self, step: int, loss: float) -> bool:
        """Store the trial's loss, and tell whether its candidate is in the worse half and clearly behind the best."""
        folder = self._folder / str(step)
        folder.mkdir(parents=True, exist_ok=True)
        if not math.isfinite(loss):
            loss = math.inf
        files.write_atomic(folder / self._trial.name, repr(loss))
        losses = defaultdict(list)
        for path in folder.iterdir():
            if path.name in self._sweep.trials:
                losses[group_of(self._sweep.trials[path.name])].append(float(path.read_text()))
        means = {group: statistics.fmean(values) for group, values in losses.items()}
        ours = means[group_of(self._sweep.trials[self._trial.name])]
        better = [mean for mean in means.values() if mean < ours]
        is_in_worse_half = len(better) >= len(means) / 2
        is_clearly_behind = ours > (1 + CLEAR_GAP) * min(means.values())
        return len(means) >= MIN_CANDIDATES and is_in_worse_half and is_clearly_behind
