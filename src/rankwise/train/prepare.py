"""All that happens before the first step: every check, then setting up the run folder. A refusal changes nothing."""

import platform
import shlex
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rankwise import __version__
from rankwise.config import Config, ModelConfig
from rankwise.core import files, lock
from rankwise.core.console import format_count, log
from rankwise.core.files import user_path
from rankwise.core.processes import host_name
from rankwise.data.batches import count_sequences
from rankwise.data.corpus import Corpus, absolute, open_corpus
from rankwise.data.mixture import Mixture
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError, ignore
from rankwise.evaluation import task_names
from rankwise.jobs.queued import ensure_not_queued
from rankwise.model.hf import open_pretrained
from rankwise.model.shape import Shape, resolve_shape
from rankwise.plan.hardware import find_hardware
from rankwise.plan.layout import LAYOUT_KEYS, Layout, choose_layout
from rankwise.recipe import DEFAULT_RECIPE, load_config, to_toml, validate
from rankwise.slurm import env
from rankwise.store.checkpoints import Checkpoint, SharedCheck, TensorFiles
from rankwise.store.events import StartEvent
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.store.sweep import Rungs, SweepManifest
from rankwise.train.job import Outcome, TrainPlan

# What a resume may change. Data and tokenizer are compared by their contents instead, and the length may not fall
# below what the run was started with.
FREE_SECTIONS = ("checkpoint.", "eval.", "log.")
FREE_KEYS = {f"data.{key}" for key in ("path", "val", "dtype", "tokenizer")}
FREE_KEYS |= {
    f"train.{key}" for key in ("steps", "tokens", "max_skips", "reduce_precision", "deterministic", *LAYOUT_KEYS)
}
Corpora = dict[str, Corpus]  # those opened already, for checking many runs


@dataclass(frozen=True)
class TrainRequest:
    out: Path
    recipe: str | Path | None
    overrides: Mapping[str, Any]
    ranks: int | None
    tasks: int = 1  # that the ranks are shared among, under srun or torchrun
    node_tasks: int = 1


@dataclass(frozen=True)
class ValidatedRun:
    """A request that has passed every check which does not depend on the hardware."""

    run: RunFolder
    saved: RunManifest | None
    manifest: RunManifest
    shape: Shape
    corpus: Corpus
    tokenizer: Tokenizer | None
    resume: Checkpoint | None
    pretrained: TensorFiles | None

    def is_finished(self) -> bool:
        if self.resume and self.resume.step >= self.manifest.config.steps:
            log.info(f"{self.run.path} has already taken {self.resume.step} steps. To go on, raise train.steps.")
            if self.saved and (tasks := self.manifest.config.eval.tasks) not in (None, self.saved.config.eval.tasks):
                words = ["rankwise", "eval", str(self.run.path), "--tasks", ",".join(tasks or ())]
                log.info(f"A finished run keeps its settings. To score it: {shlex.join(words)}")
            return True
        return False

    def write(self) -> None:
        files.write_json(self.run.manifest_file, self.manifest.model_dump(mode="json"))
        files.write_atomic(self.run.config_file, to_toml(self.manifest.config))
        if self.tokenizer and not self.resume:
            self.tokenizer.save(self.run.tokenizer)

    def announce(self, where: str) -> None:
        config, saved, tokens = self.manifest.config, self.saved, len(self.corpus.train)
        epochs = config.steps * config.tokens_per_step / tokens
        log.info(
            f"{self.shape.arch}, {format_count(self.shape.parameters)} parameters, "
            f"{config.optim.name}: {config.steps:,} "
            f"steps of {config.tokens_per_step:,} tokens, "
            f"{format_count(epochs)} epochs of {format_count(tokens)} tokens, on {where}."
        )
        if isinstance(mix := self.corpus.train, Mixture):
            each = (epochs * tokens * w / sum(mix.weights) / n for w, n in zip(mix.weights, mix.lengths, strict=True))
            log.info(f"By data.weights, the epochs of each path are {', '.join(map(format_count, each))}.")
        if self.resume:
            log.info(f"Resuming from step {self.resume.step}.")
        elif saved:
            log.info("The last attempt ended before its first checkpoint, so this one starts from step 0.")
        if saved and config.steps != saved.config.steps and config.optim.schedule != "constant":
            log.info(f"The {config.optim.schedule} schedule now spans {config.steps:,} steps, so the rate may jump.")
        if config.optim.warmup > config.steps:
            log.info(f"optim.warmup={config.optim.warmup} outlasts the run, which will not reach its full rate.")
        if self.corpus.val is None:
            log.info("There is no validation data, so no validation loss. To have one, set data.val.")


@contextmanager
def prepare(request: TrainRequest, shared_check: SharedCheck | None = None) -> Iterator[TrainPlan | Outcome]:
    """Yields the job, or the outcome of a run that has already finished, and holds the run's lock meanwhile."""
    run = RunFolder(request.out)
    with lock.claim(run.path):
        ensure_not_queued(run)
        run.stop_file.unlink(missing_ok=True)  # left for an attempt that has died since
        try:
            yield _prepare(run, request, shared_check)
        finally:
            with ignore(OSError):
                run.stop_file.unlink()


def prepare_again(request: TrainRequest, overrides: Mapping[str, Any]) -> TrainPlan | Outcome:
    """Inside `prepare`, for a restart: from the run's own settings, as a recipe may have been edited since."""
    return _prepare(RunFolder(request.out), replace(request, recipe=None, overrides=overrides))


def check_request(
    run: RunFolder,
    request: TrainRequest,
    *,
    thorough: bool = True,
    corpora: Corpora | None = None,
    shared_check: SharedCheck | None = None,
) -> ValidatedRun:
    """Writes nothing. Unless `thorough`, it does not read the checkpoint's tensors, which can take minutes."""
    run.refuse_if_foreign()
    saved = run.manifest() if run.has_progress() else None
    # Before its first step a run has nothing to protect, so a command that names the data again starts it afresh.
    continuing = saved is not None or (run.config_file.exists() and "data.path" not in request.overrides)
    config = load_config(request.recipe or (run.config_file if continuing else DEFAULT_RECIPE), request.overrides)
    corpora, data = {} if corpora is None else corpora, config.data.model_dump_json()
    corpus = corpora[data] = corpora.get(data) or open_corpus(config.data)
    resume = run.newest_checkpoint(thorough=thorough, shared=shared_check)
    # Once there is a checkpoint, the model that the run started from is not needed again.
    model, pretrained = _starting_model(config.model, saved.config.model if saved and resume else None)
    tokenizer = _choose_tokenizer(corpus, pretrained, run.tokenizer if resume and model.init_from else None)
    shape = resolve_shape(model, config.data.seq_len, corpus.vocab)
    _check_data(config, shape, corpus)
    _check_tasks(run, config.eval.tasks, tokenizer)

    manifest = RunManifest(
        id=saved.id if saved else uuid.uuid4().hex[:16],
        config=_resolved(config, shape, model.init_from),
        first_steps=saved.first_steps if saved else config.steps,
        train_data=corpus.train_fingerprint,
        val_data=corpus.val_fingerprint,
        tokenizer=tokenizer.fingerprint if tokenizer else None,
        eos=tokenizer.eos if tokenizer else None,
    )
    if saved:
        _check_same_experiment(run, saved, manifest)
    return ValidatedRun(run, saved, manifest, shape, corpus, tokenizer, resume, pretrained)


def _prepare(run: RunFolder, request: TrainRequest, shared_check: SharedCheck | None = None) -> TrainPlan | Outcome:
    checked = check_request(run, request, shared_check=shared_check)
    config, shape, corpus, resume = checked.manifest.config, checked.shape, checked.corpus, checked.resume
    if resume and checked.is_finished():
        return Outcome("finished", resume.step)
    hardware = find_hardware(config.train.device, request.ranks, request.tasks, request.node_tasks)
    asked = {key: getattr(config.train, key) for key in LAYOUT_KEYS}
    starts = [event for event in run.events() if isinstance(event, StartEvent) and event.layout and resume]
    earlier = Layout(**starts[-1].layout or {}) if starts and starts[-1].asked == asked else None
    layout = choose_layout(config, shape, hardware, earlier)

    shared = RunFolder(run.path.absolute())  # other nodes may start in another directory
    sources = corpus.train, corpus.val, resume, checked.pretrained
    job = TrainPlan(shared, checked.manifest.id, config, shape, layout, *sources, _rungs(run, config))
    checked.announce(f"{layout.ranks} {layout.device} rank{f's ({layout.parallel})' if layout.ranks > 1 else ''}")
    checked.write()
    run.logs.mkdir(exist_ok=True)
    run.roll_back(resume.step if resume else 0)
    step = resume.step if resume else 0
    run.record(StartEvent(step=step, layout=asdict(layout), pass_size=job.pass_size, asked=asked, **_provenance()))
    return job


def _rungs(run: RunFolder, config: Config) -> Rungs | None:
    """A trial that goes on after being pruned does so because somebody wants it to."""
    trial = run.path.resolve()
    sweep = SweepManifest.read(trial.parent)
    if sweep and sweep.prune and trial.name in sweep.trials and not any(each.pruned for each in run.history().attempts):
        return Rungs(trial, sweep, config.steps, config.tokens_per_step, config.optim.warmup)
    return None


def _starting_model(model: ModelConfig, saved: ModelConfig | None) -> tuple[ModelConfig, TensorFiles | None]:
    if model.init_from is None:
        return model, None
    name = str(absolute(model.init_from)) if user_path(model.init_from).exists() else model.init_from
    if saved and saved.init_from in (name, absolute(name)):
        return saved.model_copy(update=model.model_dump(exclude_unset=True, exclude={"init_from"})), None
    source = open_pretrained(name)
    theirs = asdict(resolve_shape(source.model, 1))
    asked = model.model_dump(exclude_unset=True, exclude={"init_from"})
    for key, value in asked.items():
        if key != "context" and not key.startswith("rope_") and value != theirs[key]:
            raise UserError(f"model.{key}={value}, but {name} has {theirs[key]}. Leave that key out.")
    return source.model.model_copy(update=asked | {"init_from": name}), source.tensors


def _choose_tokenizer(corpus: Corpus, pretrained: TensorFiles | None, kept: Path | None) -> Tokenizer | None:
    """The data's own; for bare token files, that of the model the run starts from."""
    folder = pretrained.folder if pretrained else kept
    if folder is None or not (folder / "tokenizer.json").exists():
        return corpus.tokenizer
    theirs = load_tokenizer(str(folder.absolute()))
    if pretrained and corpus.tokenizer and corpus.tokenizer.fingerprint != theirs.fingerprint:
        raise UserError(
            f"The data was made with the tokenizer {corpus.tokenizer.name}, whose ids mean something else to the model "
            "in model.init_from. Tokenize the text again, giving that model as --tokenizer."
        )
    return corpus.tokenizer or theirs


def _check_data(config: Config, shape: Shape, corpus: Corpus) -> None:
    if corpus.max_id >= shape.vocab:
        raise UserError(
            f"The token id {corpus.max_id} in {corpus.max_id_place} is beyond the vocabulary of {shape.vocab}. "
            f"Set model.vocab to at least {corpus.max_id + 1}, or check data.dtype and the tokenizer."
        )
    if count_sequences(len(corpus.train), config.data.seq_len) < config.train.batch:
        raise UserError(
            f"Too little data: {len(corpus.train):,} training tokens, and one step of train.batch={config.train.batch} "
            f"sequences of data.seq_len={config.data.seq_len} takes {config.tokens_per_step + 1:,}. "
            "Add text, or lower those two."
        )


def _check_tasks(run: RunFolder, tasks: list[str] | None, tokenizer: Tokenizer | None) -> None:
    """Only when they are new to the run: a task's file that is gone by the next attempt must not end it."""
    if not tasks:
        return
    if tokenizer is None:
        raise UserError("eval.tasks needs a tokenizer, and bare token files have none. Name it in data.tokenizer.")
    with ignore(UserError):
        if run.manifest().config.eval.tasks == task_names.spelled_out(tasks):
            return
    task_names.resolve(tasks)


def _resolved(config: Config, shape: Shape, init_from: str | None) -> Config:
    """The same settings with nothing left to derive, and with paths that hold in any working directory."""
    settled = {f"model.{key}": value for key, value in asdict(shape).items()}
    settled |= {"model.init_from": init_from, "train.steps": config.steps, "train.tokens": None}
    settled |= {"data.path": absolute(config.data.path), "data.val": absolute(config.data.val)}
    settled["eval.tasks"] = task_names.spelled_out(config.eval.tasks or ())
    if config.data.tokenizer and user_path(config.data.tokenizer).exists():
        settled["data.tokenizer"] = absolute(config.data.tokenizer)
    return validate(config.flat() | settled)


def _check_same_experiment(run: RunFolder, saved: RunManifest, wanted: RunManifest) -> None:
    def refuse(difference: str) -> UserError:
        return UserError(f"{run.path} was started with {difference}. Go back to that, or give another --out.")

    if (saved.tokenizer, saved.eos) != (wanted.tokenizer, wanted.eos):
        raise refuse(f"another tokenizer or EOS (that of {saved.config.data.tokenizer or saved.config.data.path})")
    if saved.train_data != wanted.train_data:
        raise refuse(f"other training data (what {saved.config.data.path} held then)")
    if saved.val_data != wanted.val_data:
        was = f"what {saved.config.data.val or saved.config.data.path} held then" if saved.val_data else "none"
        raise refuse(f"other validation data ({was})")
    old, new = saved.config.flat(), wanted.config.flat()
    changed = [
        key for key in old if old[key] != new[key] and key not in FREE_KEYS and not key.startswith(FREE_SECTIONS)
    ]
    if wanted.config.steps < saved.first_steps:
        old["train.steps"] = saved.first_steps
        changed.append("train.steps")
    if changed:
        raise refuse("; ".join(f"{key}={old[key]}, not {new[key]}" for key in changed))


def _provenance() -> dict[str, Any]:
    commit = None
    with ignore(OSError, subprocess.SubprocessError):  # of the user's working directory, if that is a repository
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(describe, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    versions = {"rankwise": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: version(name) for name in ("torch", "numpy")},
        "git_commit": commit,
        "host": host_name(),
        "job_id": env.job_id(),
    }
