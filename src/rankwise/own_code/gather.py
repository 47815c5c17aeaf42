"""Deciding where a request's code comes from: the user's own files, or the copy that some run keeps."""

from collections.abc import Collection
from pathlib import Path

from rankwise.config import Config
from rankwise.core import hub, sources
from rankwise.core.console import printable
from rankwise.core.files import user_path
from rankwise.core.sources import Source
from rankwise.core.user_code import absolute_spec, parse_spec
from rankwise.errors import UserError, ignore
from rankwise.own_code import kept
from rankwise.own_code.kept import FOLDERS, HF_CONFIG, RunCode
from rankwise.recipe import load_config
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest

KnownSources = dict[str, Source | None]  # what was read already, by the setting's value, so all trials get the same


def gather_code(
    config: Config,
    recipe: str | Path,
    given: Collection[str],
    *,
    trust_code: bool,
    out: RunFolder | None = None,
    derived: Collection[str] = (),
    known: KnownSources | None = None,
) -> RunCode:
    """Read the files that the settings name, without running any. `given` has the keys that override the recipe.

    If the recipe is a run's config.toml, its code is that run's copy, and needs the user's trust. The same
    holds for the copy in `out`, which stands in for files that are gone, and for the keys that were `derived` from
    model.init_from when that run started.
    """
    if known is None:
        known = {}
    lender = find_run_of_recipe(recipe)
    settings = config.flat()
    found = {}
    for key in FOLDERS:
        value = settings[key]
        if not value:
            continue
        if out and key in derived and out.has_progress():
            source = borrow(out, key, trust_code=trust_code)
        elif lender and key not in given and key not in derived:
            source = _borrow_from_recipe(lender, key, value, trust_code=trust_code)
        elif out and is_gone(key, value, known) and has_copy_of(out, key, value):
            source = borrow(out, key, trust_code=trust_code)
        else:
            source = read_once(key, value, known)
        if source:
            found[key] = source
    if found and out and out.code.exists() and not kept.has_copy(out):
        raise UserError(f"The run would keep its code in {out.code}, which exists already. Give another --out.")
    return RunCode(found)


def find_run_of_recipe(recipe: str | Path) -> RunFolder | None:
    """Return the run whose config.toml the recipe is, if it is one."""
    file = Path(recipe).resolve()
    for run in (RunFolder(Path(recipe).parent), RunFolder(file.parent)):
        if run.config_file.is_file() and run.config_file.resolve() == file and _is_run(run):
            return run
    return None


def read_once(key: str, value: str, known: KnownSources) -> Source | None:
    """Read the user's own files for a setting. Return None if it names an installed library."""
    name = name_source(key, value)
    if name not in known:
        known[name] = _read_hf_config(value) if key == HF_CONFIG else _read_code(key, value)
    return known[name]


def name_source(key: str, value: str) -> str:
    """Write a setting's value in a form that is the same in any working directory."""
    if key != HF_CONFIG:
        return str(absolute_spec(value))
    return str(user_path(value).absolute())


def is_gone(key: str, value: str, known: KnownSources) -> bool:
    """Tell whether the user has no file, folder or module of the name that a setting gives."""
    path = user_path(value) if key == HF_CONFIG else parse_spec(value).file
    if path is None:
        return read_once(key, value, known) is None
    return not path.exists()


def has_copy_of(run: RunFolder, key: str, value: str) -> bool:
    """Tell whether a run keeps a copy that was made from this very path."""
    with ignore(UserError):
        manifest = run.manifest()
        return key in manifest.code and name_source(key, manifest.config.flat()[key] or value) == name_source(
            key, value
        )
    return False


def borrow(run: RunFolder, key: str, *, trust_code: bool) -> Source | None:
    """Read a run's copy for one setting. Return None if the setting names an installed library."""
    manifest = run.manifest()
    if key != HF_CONFIG and not trust_code:
        kept.require_trust(run, manifest)
    kept.check_copy(run, manifest)
    if key not in manifest.code:
        return None
    return kept.read_copy(run, manifest.code[key])


def _is_run(run: RunFolder) -> bool:
    with ignore(UserError):  # other tools write a run.json too
        return run.attempts_file.is_file() or run.manifest() is not None
    return False


def _borrow_from_recipe(run: RunFolder, key: str, value: str, *, trust_code: bool) -> Source | None:
    manifest = run.manifest()
    if key != HF_CONFIG and not trust_code:
        kept.require_trust(run, manifest)
        _refuse_edited_recipe(run, manifest)
    stored = manifest.config.flat()[key]
    if stored and name_source(key, stored) == name_source(key, value):
        return borrow(run, key, trust_code=trust_code)
    return read_once(key, value, {})


def _refuse_edited_recipe(run: RunFolder, manifest: RunManifest) -> None:
    """Refuse a config.toml with other code or arguments than run.json, because only run.json is signed."""
    recipe = load_config(run.config_file)
    signed = manifest.config.flat()
    for key, value in (kept.list_specs(recipe) | kept.list_arguments(recipe)).items():
        if value != signed.get(key):
            raise UserError(
                f"{run.config_file} has {key}={printable(str(value))}, which is not what the run was started with. "
                "That setting decides which code runs. If you made the change yourself, add --trust-code."
            )


def _read_code(key: str, value: str) -> Source | None:
    spec = parse_spec(value)
    try:
        if spec.file:
            return sources.collect_file(spec.file, search_path=True)
        return sources.collect_module(spec.place, spec.name)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _read_hf_config(name: str) -> Source:
    file = hub.fetch(name, ["config.json"]) / "config.json"
    if not file.is_file():
        raise UserError(f"{name} has no config.json. Give the folder of a Hugging Face model.")
    return Source(file.name, {file.name: file.read_bytes()}, {file.name: file})
