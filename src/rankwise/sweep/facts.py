"""What a comparison needs to know about a run. All of it comes from stored files, so no code of a user runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankwise.core import redact
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.model.inherited import read_inherited
from rankwise.model.shape import default_hidden
from rankwise.own_code.kept import name_in
from rankwise.plan.layout import LAYOUT_KEYS
from rankwise.recipe import DERIVED_KEYS, SHAPE_KEYS
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.store.sweep import SEED, Values
from rankwise.sweep.choices import applies
from rankwise.sweep.chosen import find_chosen
from rankwise.sweep.values import FORK

INCIDENTAL_SECTIONS = ("checkpoint.", "log.")
INCIDENTAL_KEYS = {
    *("eval.every", "eval.tasks", "data.dtype", "train.max_skips", "train.deterministic"),
    *(f"train.{key}" for key in LAYOUT_KEYS),
}


@dataclass(frozen=True)
class RunFacts:
    """A third-party job has none of these."""

    manifest: RunManifest | None = None
    settings: Values = field(default_factory=dict)  # those that have an effect on the run
    contents: Values = field(default_factory=dict)  # for a setting that names files or a run, what was in them
    derived_keys: frozenset[str] = frozenset()  # the settings that follow from others

    def identity(self, key: str) -> Any:
        """Return what tells two values of a setting apart. Files may be moved, and may be edited in place."""
        return self.contents.get(key) or self.settings.get(key)


def is_incidental(key: str) -> bool:
    """Tell whether a setting changes at most the rounding of what a run learns."""
    return key.startswith(INCIDENTAL_SECTIONS) or key in INCIDENTAL_KEYS


def read_facts(path: Path) -> RunFacts:
    """Read the facts of a run. One damaged run must not hide the others, so it only gets a warning."""
    run = RunFolder(path)
    if not run.is_training_run():
        return RunFacts()
    try:
        manifest = run.manifest()
        contents = _describe_contents(run, manifest)
    except UserError as error:
        log.warning(f"The settings of {path} are not compared: {error}")
        return RunFacts()
    flat = redact.without_in(manifest.config.flat())
    settings = {key: value for key, value in flat.items() if applies(key, flat)}
    if manifest.fork:
        settings[FORK] = f"{manifest.fork.path}@{manifest.fork.step}"
    contents = {key: content for key, content in contents.items() if settings.get(key)}
    return RunFacts(manifest, settings, contents, _find_derived_keys(manifest))


def _describe_contents(run: RunFolder, manifest: RunManifest) -> Values:
    config = manifest.config
    own_val_data = None if config.data.val else manifest.val_data
    contents: Values = {
        "data.path": (manifest.train_data, own_val_data, manifest.tokenizer),
        "data.val": manifest.val_data,
        "data.tokenizer": manifest.tokenizer,
    }
    for key, copy in manifest.code.items():
        contents[key] = (name_in(key, config), sorted(copy.files.values()))
    source = read_inherited(run).parent if config.model.init_from else None
    if source:
        contents["model.init_from"] = (source.run, source.step)
    if manifest.fork:
        contents[FORK] = (_describe_trunk(Path(manifest.fork.path), manifest.fork.run), manifest.fork.step)
    return contents


def _describe_trunk(path: Path, run_id: str) -> Any:
    """Describe a branch's parent without its seed, so that the branches of a trunk's seeds form one candidate."""
    with ignore(OSError, UserError):
        if RunFolder(path).manifest().id == run_id:
            trunk = read_facts(path)
            return [(key, trunk.identity(key)) for key in trunk.settings if key != SEED and not is_incidental(key)]
    return run_id


def _find_derived_keys(manifest: RunManifest) -> frozenset[str]:
    """List the keys whose stored value is the one that rankwise fills in."""
    config = manifest.config
    model = config.model
    if model.init_from:
        return frozenset([*SHAPE_KEYS, "model.vocab", "model.context"])
    filled_in = {
        "model.kv_heads": model.heads,
        "model.head_dim": model.width // model.heads,
        "model.hidden": default_hidden(model.width, multiple=128),
        "model.context": config.data.seq_len,
    }
    settings = config.flat()
    derived = {key for key, value in filled_in.items() if settings.get(key) in (value, None)}
    if model.size:
        chosen = find_chosen(config)
        derived.update(key for key in DERIVED_KEYS if key not in chosen)
        if chosen["train.tokens"]:
            derived.discard("train.steps")
    return frozenset(derived)
