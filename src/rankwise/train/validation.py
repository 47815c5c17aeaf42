"""Checking a request to train, as far as that is possible without knowing the hardware.

The checks write nothing, except that they restore a lost run.json or config.toml.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path

from rankwise.config import Config, DataConfig, ModelConfig, flatten
from rankwise.core import files
from rankwise.core.console import format_count, log
from rankwise.core.user_code import absolute_spec
from rankwise.data.batches import count_sequences
from rankwise.data.chat_data import ChatData
from rankwise.data.checksums import refuse_damaged
from rankwise.data.corpus import Corpus, absolute_paths, arrange_chats, open_corpus
from rankwise.data.epochs import count_epochs, count_epochs_of_sources, with_length_in_steps
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError, ignore
from rankwise.evaluation import task_names
from rankwise.model.choice import ChosenModel, absolute_if_local, choose_model
from rankwise.model.inherited import add_model_settings
from rankwise.model.measured import ModelFacts, TrialResult, separates_chats
from rankwise.model.parent import point_at_frozen_model, start_from
from rankwise.model.shape import resolve_shape
from rankwise.own_code import kept
from rankwise.own_code.gather import gather_code
from rankwise.plan.auto import Derivation, derive
from rankwise.recipe import DEFAULT_RECIPE, load_config, to_toml, validate
from rankwise.store.checkpoints import Checkpoint, SharedCheck
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.train.branching import announce_branch, check_branch, check_length, make_fork
from rankwise.train.chats import announce_chats, announce_few_validation_chats, check_loss_on_chats
from rankwise.train.fork_point import ForkPoint, find_fork_point
from rankwise.train.job import TrainRequest
from rankwise.train.manifest import make_manifest
from rankwise.train.restore import restore_lost_files, restore_tokenizer
from rankwise.train.resuming import check_same_batches, check_same_data_as_planned, check_same_experiment
from rankwise.train.trial.launch import Trials, try_out

Corpora = dict[str, Corpus]  # the corpora that are open already, by their settings, for checking many runs


@dataclass(frozen=True)
class ValidatedRun:
    """A request that has passed every check which does not depend on the hardware."""

    run: RunFolder
    saved: RunManifest | None  # the run's manifest so far, if it has taken a step
    manifest: RunManifest
    shape: ModelFacts
    corpus: Corpus
    tokenizer: Tokenizer | None
    resume: Checkpoint | None  # for a branch that is still to be made, its parent's
    chosen: ChosenModel
    code: kept.RunCode
    trial: TrialResult | None
    fork_point: ForkPoint | None  # set for a branch that is still to be made
    derivation: Derivation

    @property
    def is_finished(self) -> bool:
        return self.resume is not None and self.resume.step >= self.manifest.config.steps

    def write(self) -> None:
        """Store the settings, the code and the tokenizer in the run folder."""
        kept.store(self.run, self.manifest, self.code)
        if self.trial:
            self.trial.write(self.run.trial_file)
        files.write_atomic(self.run.config_file, to_toml(self.manifest.config))
        if not self.resume:
            self.chosen.keep_source(self.run, is_frozen=self.manifest.config.lora.rank is not None)
        if self.tokenizer and (self.fork_point or not self.resume):
            self.tokenizer.save(self.run.tokenizer)
        elif self.tokenizer:
            restore_tokenizer(self.run, self.tokenizer)
        if self.fork_point:
            self.fork_point.hand_over(self.run)

    def point_at_copies(self) -> Config:
        """Return the settings for the ranks, with the paths of the copies that `write` makes."""
        config = kept.point_at_copy(self.manifest.config, self.manifest.code, self.run.code)
        if self.chosen.parent:
            return start_from(config, self.run.parent_copy)
        return point_at_frozen_model(config, self.run) if self.resume else config

    def announce_finished(self) -> None:
        """Tell the user why a finished run does nothing."""
        assert self.resume is not None
        keys = "train.epochs or train.steps" if isinstance(self.corpus.train, ChatData) else "train.steps"
        log.info(f"{self.run.path} has already taken {self.resume.step} steps. To train further, raise {keys}.")
        tasks = self.manifest.config.eval.tasks
        if tasks and self.saved and tasks != self.saved.config.eval.tasks:
            command = shlex.join(["rankwise", "eval", str(self.run.path), "--tasks", ",".join(tasks)])
            log.info(f"The settings of a finished run do not change. To evaluate it on those tasks, run: {command}")

    def announce(self, hardware: str) -> None:
        """Tell the user what will be trained. `hardware` describes the ranks, as in "2 ranks"."""
        config = self.manifest.config
        data = self.corpus.train
        position = self.manifest.position
        self.derivation.announce()
        log.info(
            f"{self.shape.arch}, {format_count(self.shape.parameters)} parameters, {config.optim.label}: "
            f"{config.steps:,} steps of {config.tokens_per_step:,} tokens, "
            f"{format_count(count_epochs(config, data, position))} epochs of {format_count(len(data))} tokens, "
            f"on {hardware}."
        )
        if isinstance(data, ChatData):
            announce_chats(config, data, self.shape.arch)
        epochs = count_epochs_of_sources(config, data, position)
        if config.data.weights:
            log.info(f"By data.weights, the epochs of each path are {', '.join(map(format_count, epochs))}.")
        if self.fork_point:
            announce_branch(self.fork_point, self.manifest)
        elif self.resume:
            log.info(f"Resuming from step {self.resume.step}.")
        elif self.saved:
            log.info("The last attempt ended before its first checkpoint, so this one starts from step 0.")
        if self.chosen.parent:
            self.chosen.parent.announce()
        self._announce_surprises()

    def _announce_surprises(self) -> None:
        """Point out settings that are allowed, but may not do what the user expects."""
        config = self.manifest.config
        optim = config.optim
        has_new_length = self.saved is not None and config.steps != self.saved.config.steps
        if has_new_length and optim.schedule != "constant":
            log.info(f"The {optim.schedule} schedule now spans {config.steps:,} steps, so the learning rate may jump.")
        if optim.warmup > config.steps:
            log.info(f"optim.warmup={optim.warmup} is longer than the run, so the peak learning rate is not reached.")
        if self.corpus.val is None:
            log.info("There is no validation data, so there will be no validation loss. To get one, set data.val.")
        elif isinstance(self.corpus.val, ChatData):
            announce_few_validation_chats(self.corpus.val)


def check_request(
    run: RunFolder,
    request: TrainRequest,
    *,
    thorough: bool = True,
    corpora: Corpora | None = None,
    shared_check: SharedCheck | None = None,
    trials: Trials | None = None,
) -> ValidatedRun:
    """Check a request against its data and against the run so far. Raise UserError to refuse it.

    Only a `thorough` check reads the checkpoint's tensors, which can take minutes. `shared_check` spreads that work.
    """
    restore_lost_files(run)
    run.refuse_if_foreign()
    saved = run.manifest() if run.has_progress() else None
    parent = find_fork_point(run, request.fork, request.fork_point, thorough=thorough)
    past = parent.run if parent else run  # a branch that is still to be made reads all earlier state from its parent
    earlier = parent.manifest if parent else saved
    recipe = _choose_recipe(past, request, earlier)
    config = load_config(recipe, request.overrides)
    corpus = _open_corpus_once(config.data, corpora)
    derivation = derive(config, corpus.vocab, len(corpus.train), earlier.config if earlier else None)
    config = derivation.config
    resume = parent.checkpoint if parent else run.newest_checkpoint(thorough=thorough, shared=shared_check)

    saved_model = earlier.config.model if earlier and resume else None
    chosen = choose_model(config, corpus.vocab, saved_model, run=run, trust_code=request.trust_code, thorough=thorough)
    tokenizer = corpus.tokenizer
    if chosen.settings.init_from:
        tokenizer = _choose_tokenizer(past, corpus, chosen.source_folder)
    unset = [key for key, value in config.flat().items() if value is None]
    config = _resolve_config(config, chosen.settings)
    code = _gather_code(past, request, recipe, config, unset, chosen)
    _check_data(config, corpus)
    _check_tasks(run, config.eval.tasks, tokenizer)

    manifest = make_manifest(config, corpus, tokenizer).model_copy(update={"code": code.describe()})
    if saved:
        manifest = manifest.model_copy(update={"id": saved.id, "fork": saved.fork})
        check_same_experiment(run, saved, manifest, code)
    if parent:
        check_branch(run, parent, manifest, code)
    if not saved and recipe == run.config_file:
        check_same_data_as_planned(run, manifest)
    refuse_damaged(corpus.files)
    trial = None
    if not config.is_stock:
        source = _locate_first_weights(past, config, chosen, is_resumed=resume is not None)
        trial = (trials.try_out if trials else try_out)(config, code, past.trial_file, source)
    shape = trial.model if trial else resolve_shape(config.model, config.data.seq_len)
    if trial and isinstance(corpus.train, ChatData):
        check_loss_on_chats(trial.model)

    corpus = arrange_chats(corpus, may_pack=separates_chats(shape))
    manifest = _with_batches(manifest, corpus, saved, parent)
    if saved:
        check_same_batches(run, saved, manifest)
    if parent:
        check_length(parent, manifest.config)
    return ValidatedRun(run, saved, manifest, shape, corpus, tokenizer, resume, chosen, code, trial, parent, derivation)


def _locate_first_weights(run: RunFolder, config: Config, chosen: ChosenModel, *, is_resumed: bool) -> str | None:
    """Return where the weights of model.init_from are now, or None if this attempt does not read them."""
    if chosen.parent:
        return str(chosen.parent.run.path)
    if not is_resumed:
        return config.model.init_from
    if config.lora.rank:
        return point_at_frozen_model(config, run).model.init_from
    return None


def _gather_code(
    run: RunFolder, request: TrainRequest, recipe: str | Path, config: Config, derived: list[str], chosen: ChosenModel
) -> kept.RunCode:
    given = flatten(request.overrides)
    known = {} if request.known_sources is None else request.known_sources
    known.update(chosen.made_sources)
    return gather_code(config, recipe, given, trust_code=request.trust_code, out=run, derived=derived, known=known)


def _choose_recipe(run: RunFolder, request: TrainRequest, saved: RunManifest | None) -> str | Path:
    """Return the recipe that the user named, else the run's own settings, else the default recipe."""
    if request.recipe:
        return request.recipe
    if saved:
        return run.config_file
    # Before its first step a run has nothing to protect, so a command that names the data again starts it anew.
    if run.config_file.exists() and "data.path" not in request.overrides:
        return run.config_file
    return DEFAULT_RECIPE


def _open_corpus_once(data: DataConfig, corpora: Corpora | None) -> Corpus:
    if corpora is None:
        return open_corpus(data)
    key = data.model_dump_json()
    if key not in corpora:
        corpora[key] = open_corpus(data)
    return corpora[key]


def _choose_tokenizer(run: RunFolder, corpus: Corpus, source_folder: Path | None) -> Tokenizer | None:
    """Return the data's tokenizer. Bare token files have none, so for those return that of model.init_from."""
    folder = source_folder or run.tokenizer  # a resumed run has its own copy
    if not (folder / "tokenizer.json").exists():
        return corpus.tokenizer
    model_tokenizer = load_tokenizer(str(folder.absolute()))
    if corpus.tokenizer is None:
        return model_tokenizer
    if source_folder and corpus.tokenizer.fingerprint != model_tokenizer.fingerprint:
        raise UserError(
            f"The data was made with the tokenizer {corpus.tokenizer.name}, whose ids mean something else to the model "
            "in model.init_from. Tokenize the text again, giving that model as --tokenizer."
        )
    return add_model_settings(corpus.tokenizer, model_tokenizer, data_has_chats=isinstance(corpus.train, ChatData))


def _check_data(config: Config, corpus: Corpus) -> None:
    """Refuse data that does not fit the model, or that is too short for one step."""
    vocab = config.model.vocab
    assert vocab is not None
    if corpus.max_id >= vocab:
        raise UserError(
            f"The token id {corpus.max_id} in {corpus.max_id_place} is beyond the vocabulary of {vocab}. "
            f"Set model.vocab to at least {corpus.max_id + 1}, or check data.dtype and the tokenizer."
        )
    if isinstance(corpus.train, ChatData):  # a step may have fewer rows than train.batch
        return
    tokens = len(corpus.train)
    if count_sequences(tokens, config.data.seq_len) < config.train.batch:
        raise UserError(
            f"Too little data: there are {tokens:,} training tokens, and one step of train.batch={config.train.batch} "
            f"sequences of data.seq_len={config.data.seq_len} takes {config.tokens_per_step + 1:,}. "
            "Add text, or lower those two settings."
        )


def _check_tasks(run: RunFolder, tasks: list[str] | None, tokenizer: Tokenizer | None) -> None:
    """Refuse eval.tasks that cannot be evaluated."""
    if not tasks:
        return
    if tokenizer is None:
        raise UserError("eval.tasks needs a tokenizer, and bare token files have none. Name it in data.tokenizer.")
    # Look tasks up only when they are new to the run. A task's file that is gone by the next attempt must not end it.
    with ignore(UserError):
        if run.manifest().config.eval.tasks == task_names.normalize(tasks):
            return
    task_names.resolve(tasks)


def _resolve_config(config: Config, model: ModelConfig) -> Config:
    """Return the same settings with nothing left to derive, and with paths that hold in any working directory."""
    settings = config.model_copy(update={"model": model}).flat()
    settings["optim.code"] = absolute_spec(config.optim.code)
    settings["train.loss"] = absolute_spec(config.train.loss)
    settings["data.path"] = absolute_paths(config.data.path)
    settings["data.val"] = absolute_paths(config.data.val)
    settings["eval.tasks"] = task_names.normalize(config.eval.tasks or ())
    if config.data.tokenizer:
        settings["data.tokenizer"] = absolute_if_local(config.data.tokenizer)
    return validate(settings)


def _with_batches(
    manifest: RunManifest, corpus: Corpus, saved: RunManifest | None, parent: ForkPoint | None
) -> RunManifest:
    """Fill in what depends on whether the model can take packed chats, which includes the steps of an epoch."""
    one_chat_per_row = isinstance(corpus.train, ChatData) and not corpus.train.is_packed
    manifest = manifest.model_copy(update={"one_chat_per_row": one_chat_per_row})
    fork = make_fork(parent, manifest, corpus.train) if parent else manifest.fork
    config = with_length_in_steps(manifest.config, corpus.train, fork)
    first_steps = saved.first_steps if saved else config.steps
    return manifest.model_copy(update={"config": config, "first_steps": first_steps, "fork": fork})
