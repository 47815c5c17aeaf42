"""What a branch may change, and what each change means. The parent's weights and optimizer state must still fit."""

from rankwise.config import Config
from rankwise.core.console import format_count, log, printable
from rankwise.data.chat_data import ChatData
from rankwise.data.position import carry_position, has_same_batches, list_sources, match_sources
from rankwise.data.stream import TokenStream
from rankwise.errors import UserError
from rankwise.own_code.changes import is_same_code, refuse_changed_code
from rankwise.own_code.kept import RunCode, has_copy, name_in
from rankwise.store.fork import Fork
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.store.sweep import CHOICE_KEYS
from rankwise.train.fork_point import ForkPoint
from rankwise.train.schedule import schedule

CHANGEABLE_SECTIONS = ("data.", "train.", "checkpoint.", "eval.", "log.")
CHANGEABLE_KEYS = {
    # No weight depends on these.
    "model.context",
    "model.rope_theta",
    "model.rope_factor",
    "model.rope_low_freq",
    "model.rope_high_freq",
    "model.rope_original_context",
    # The optimizers read these in every step, and keep none of them in their state.
    "optim.lr",
    "optim.embedding_lr_scale",
    "optim.matrix_lr_scale",
    "optim.muon_lr",
    "optim.muon_momentum_warmup",
    "optim.weight_decay",
    "optim.muon_weight_decay",
    "optim.beta1",
    "optim.beta2",
    "optim.clip",
    "optim.z_loss",
    "optim.warmup",
    "optim.schedule",
    "optim.min_lr_ratio",
    "optim.decay_fraction",
}
LOSS = "train.loss"  # it has no state, so it is the only code that may change
MAX_VALUE_LENGTH = 200


def check_branch(run: RunFolder, parent: ForkPoint, wanted: RunManifest, code: RunCode) -> None:
    """Refuse a branch with settings, code or a tokenizer that do not fit the parent's checkpoint."""
    old = parent.manifest
    if old.tokenizer and not wanted.tokenizer:
        raise UserError(
            f"{_show(wanted.config.data.path)} has no tokenizer, so its ids may mean something else to {parent.path}. "
            f"If it was made with that run's tokenizer, add data.tokenizer={parent.run.tokenizer}."
        )
    if old.tokenizer and old.tokenizer != wanted.tokenizer:
        raise UserError(
            f"{_show(wanted.config.data.path)} was made with another tokenizer than the data of {parent.path}. "
            f"Tokenize the text again, with --tokenizer {parent.run.tokenizer}."
        )
    _check_settings(parent, wanted.config)
    if code.sources and run.code.exists() and not has_copy(run):
        raise UserError(f"The branch would keep its code in {run.code}, which exists already. Give another --out.")
    for key in code.sources.keys() | old.code.keys():
        if key == LOSS:
            continue
        if key not in old.code or key not in code.sources:
            raise UserError(f"{key} names other code than in {parent.path}. Leave it out, and the branch has the same.")
        if not is_same_code(old.code[key], code.sources[key]):
            way_out = f"A branch goes on with the parent's code. Leave {key} out, and it gets the parent's own copy."
            refuse_changed_code(parent.run, key, code.sources[key], way_out)


def make_fork(parent: ForkPoint, branch: RunManifest, data: TokenStream | ChatData) -> Fork:
    """Describe where a new branch starts."""
    step = parent.checkpoint.step
    position = carry_position(parent.manifest, step, branch, data)
    return Fork(str(parent.path), parent.manifest.id, step, parent.manifest.tokens_at(step), position)


def check_length(parent: ForkPoint, config: Config) -> None:
    """Refuse a branch that would have no step to take."""
    step = parent.checkpoint.step
    if config.steps <= step:
        raise UserError(
            f"The branch starts after step {step}, and its length gives it no further step. A branch's length "
            f"includes what its parent has done. For 100 more steps, give train.steps={step + 100}."
        )


def announce_branch(parent: ForkPoint, branch: RunManifest) -> None:
    """Tell the user what a new branch changes, and what that means for its data and its learning rate."""
    old = parent.manifest
    step = parent.checkpoint.step
    changes = list(_list_changes(old, branch.config).values())
    if LOSS in old.code and LOSS in branch.code and old.code[LOSS].files != branch.code[LOSS].files:
        changes.append(f"the code of {LOSS}")
    log.info(f"Branching from step {step} of {parent.path}. The branch changes {'; '.join(changes) or 'no setting'}.")
    _announce_rate(old.config, branch.config, step)
    if not has_same_batches(old, branch):
        _announce_position(old, branch)
    if old.config.train.seed != branch.config.train.seed:
        log.info("Another train.seed shuffles the data anew, so text that the parent has read may come again.")
    if old.config.tokens_per_step != branch.config.tokens_per_step:
        tokens = branch.tokens_at(branch.config.steps)
        log.info(
            f"A step now takes {branch.config.tokens_per_step:,} tokens instead of {old.config.tokens_per_step:,}, so "
            f"the branch ends at {format_count(tokens)} tokens. The learning rates are not adjusted to that."
        )
    if old.val_data and branch.val_data and old.val_data != branch.val_data:
        log.info(
            "The branch has other validation data, so its validation loss cannot be compared with the parent's. "
            "To compare them, set data.val to the parent's data."
        )


def _check_settings(parent: ForkPoint, wanted: Config) -> None:
    """Refuse the changes that a branch cannot make."""
    changes = _list_changes(parent.manifest, wanted)
    refused = [key for key in changes if not _may_change(key, parent.manifest.config)]
    choices = [key for key in refused if key in CHOICE_KEYS]  # many other keys change with one of these
    if refused:
        raise UserError(
            f"A branch cannot change {', or '.join(changes[key] for key in choices or refused)}, because it goes on "
            f"with the model and the optimizer of {parent.path}. Leave that out. To take only the weights, give "
            "model.init_from in place of --from."
        )


def _announce_rate(old: Config, new: Config, step: int) -> None:
    """Give the rates on both sides of the fork, unless the branch has the parent's rate in every step."""
    if (old.optim, old.steps) == (new.optim, new.steps):
        return
    before = old.optim.lr * schedule(old.optim, step, old.steps)
    after = new.optim.lr * schedule(new.optim, step + 1, new.steps)
    last = new.optim.lr * schedule(new.optim, new.steps, new.steps)
    log.info(
        f"The branch joins the {new.optim.schedule} schedule of a run of {new.steps:,} steps. The learning rate was "
        f"{before:.3g} at step {step}. It is {after:.3g} in the next step, and {last:.3g} in the last."
    )
    has_muon = new.optim.name == "muon" and not new.optim.code
    if has_muon and new.optim.muon_lr != old.optim.muon_lr:
        before = old.optim.muon_lr * schedule(old.optim, step, old.steps)
        after = new.optim.muon_lr * schedule(new.optim, step + 1, new.steps)
        log.info(f"Most weights follow optim.muon_lr instead. Their rate goes from {before:.3g} to {after:.3g}.")
    elif has_muon and new.optim.lr != old.optim.lr:
        log.info(f"Most weights follow optim.muon_lr, which stays at {new.optim.muon_lr:g}.")


def _announce_position(parent: RunManifest, branch: RunManifest) -> None:
    if parent.config.data.seq_len != branch.config.data.seq_len:
        log.info("Another data.seq_len cuts the data anew, so text that the parent has read may come again.")
        return
    matches = match_sources(parent, branch)
    for number, paths in enumerate(list_sources(branch.config.data)):
        if matches[number] is None:
            log.info(f"{_show(paths)}: the branch starts a first epoch.")
        else:
            drawn = branch.position.drawn_from(number)
            log.info(f"{_show(paths)}: the branch goes on after the {drawn:,} sequences that were read before.")


def _list_changes(parent: RunManifest, wanted: Config) -> dict[str, str]:
    """Describe each setting that differs, by its key. Files of code are left out, as only their contents count."""
    old = parent.config.flat()
    new = wanted.flat()
    changes = {}
    for key in old | new:
        is_kept = key in parent.code and new[key] and name_in(key, parent.config) == name_in(key, wanted)
        if old.get(key) != new.get(key) and not is_kept:
            changes[key] = f"{key} from {_show(old.get(key))} to {_show(new.get(key))}"
    return changes


def _may_change(key: str, parent: Config) -> bool:
    if key == "data.seq_len" and parent.model.code:  # the class is built for this length, and its weights may be too
        return False
    return key in CHANGEABLE_KEYS or key.startswith(CHANGEABLE_SECTIONS)


def _show(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return printable(str(value))[:MAX_VALUE_LENGTH]
