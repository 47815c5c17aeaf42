"""What a resume may change. Any other change would make the run a different experiment, so it is refused."""

import shlex
from typing import NoReturn

from rankwise.errors import UserError
from rankwise.own_code.changes import is_same_code, refuse_changed_code
from rankwise.own_code.kept import RunCode, name_in
from rankwise.plan.layout import LAYOUT_KEYS
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.verdict import CauseId

CHANGEABLE_SECTIONS = ("checkpoint.", "eval.", "log.")
CHANGEABLE_KEYS = {
    # The data and the tokenizer are compared by their contents instead.
    "data.path",
    "data.val",
    "data.dtype",
    "data.tokenizer",
    # The run may get longer, but not shorter than it was at its start.
    "train.steps",
    "train.tokens",
    "train.epochs",
    # These change at most the rounding of a step.
    "train.max_skips",
    "train.reduce_precision",
    "train.deterministic",
    *(f"train.{key}" for key in LAYOUT_KEYS),
}


def check_same_experiment(run: RunFolder, saved: RunManifest, wanted: RunManifest, code: RunCode) -> None:
    """Refuse to resume with other code or data, or with settings that would change what the run computes."""
    for key, source in code.sources.items():
        if key in saved.code and not is_same_code(saved.code[key], source):
            resume = shlex.join(["rankwise", "train", "--out", str(run.path)])
            way_out = f"To resume with the run's own copy, run `{resume}`. To train the new code, give another --out."
            refuse_changed_code(run, key, source, way_out)
    difference = _describe_other_data(saved, wanted) or _describe_other_settings(saved, wanted)
    if difference:
        _refuse(run, difference)


def check_same_data_as_planned(run: RunFolder, wanted: RunManifest) -> None:
    """Refuse to begin on data that has changed since the run was set up, as while it waited in a queue or a sweep."""
    if not run.is_training_run():
        return
    planned = run.manifest()
    difference = _describe_other_data(planned, wanted)
    if difference and planned.config.data == wanted.config.data:
        raise UserError(
            f"{run.path} was set up with {difference}, and has taken no step. "
            "Restore that data, or repeat the first command to train on the data as it is now.",
            cause=CauseId.DATA_CHANGED,
        )


def check_same_batches(run: RunFolder, saved: RunManifest, wanted: RunManifest) -> None:
    """Refuse to resume a run with fewer steps than at its start, or with its chats in other rows."""
    if saved.one_chat_per_row != wanted.one_chat_per_row:
        rows = "one chat in each row" if saved.one_chat_per_row else "packed chats"
        _refuse(run, f"{rows}, under another version of transformers or of rankwise")
    if wanted.config.steps < saved.first_steps:
        _refuse(run, f"train.steps={saved.first_steps}, not {wanted.config.steps}")


def _refuse(run: RunFolder, difference: str) -> NoReturn:
    raise UserError(f"{run.path} was started with {difference}. Go back to that, or give another --out.")


def _describe_other_data(saved: RunManifest, wanted: RunManifest) -> str:
    """Describe the tokenizer or the data of the saved run if it differs. Return "" if nothing does."""
    data = saved.config.data
    if saved.tokenizer != wanted.tokenizer or saved.eos != wanted.eos:
        return f"another tokenizer or EOS (that of {data.tokenizer or data.path})"
    if saved.train_data != wanted.train_data:
        return f"other training data (what {data.path} held then)"
    if saved.val_data == wanted.val_data:
        return ""
    if saved.val_data:
        return f"other validation data (what {data.val or data.path} held then)"
    return "other validation data (none)"


def _describe_other_settings(saved: RunManifest, wanted: RunManifest) -> str:
    """List both values of each setting that has changed and may not. Return "" if there is none."""
    old_values = saved.config.flat()
    new_values = wanted.config.flat()
    differences = []
    for key in old_values | new_values:
        old = old_values.get(key)
        new = new_values.get(key)
        is_kept = key in saved.code and key in wanted.code
        if is_kept and name_in(key, saved.config) == name_in(key, wanted.config):
            continue  # the files are compared by their contents
        if old == new and key in wanted.code:
            differences.append(f"{key}={old} from an installed library, not from your own files")
        elif old != new and not _may_change(key):
            differences.append(f"{key}={old}, not {new}")
    return "; ".join(differences)


def _may_change(key: str) -> bool:
    return key in CHANGEABLE_KEYS or key.startswith(CHANGEABLE_SECTIONS)
