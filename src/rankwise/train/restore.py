"""Making a run's small files again if they are lost: from a checkpoint, from each other or from the data."""

import shutil
from pathlib import Path

from rankwise.core import files
from rankwise.core.console import log
from rankwise.data.corpus import open_corpus
from rankwise.data.tokenizer import Tokenizer, load_tokenizer
from rankwise.errors import UserError, ignore
from rankwise.recipe import load_config, to_toml
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.train.manifest import make_manifest


def restore_lost_files(run: RunFolder) -> None:
    """Write those of the two files that are missing or empty. A folder that holds no run is left alone."""
    if not run.attempts_file.is_file() and not run.has_checkpoint():
        return
    content = run.checkpoints.describe_run()
    if content is None:
        was_started = run.has_checkpoint() or bool(run.events())
        if was_started and run.config_file.is_file() and not run.watch_file.exists():
            files.write_json(run.manifest_file, _rebuild_manifest(run).model_dump(mode="json"))
            log.warning(f"{run.manifest_file} was lost, and is made again from config.toml and the data as it is now.")
        return
    if not _has_manifest_file(run):
        files.write_json(run.manifest_file, content)
        log.warning(f"{run.manifest_file} was lost or damaged, and is restored from the newest checkpoint.")
    if not run.config_file.exists() or run.config_file.stat().st_size == 0:
        files.write_atomic(run.config_file, to_toml(run.manifest().config))
        log.warning(f"{run.config_file} was lost, and is restored from run.json.")


def restore_tokenizer(run: RunFolder, tokenizer: Tokenizer) -> None:
    """Write a run's copy of its tokenizer again if it is lost or damaged. The old files are kept beside it."""
    if _holds(run.tokenizer, tokenizer):
        return
    old = run.tokenizer.with_name("damaged-tokenizer")
    if run.tokenizer.exists():
        shutil.copytree(run.tokenizer, old, dirs_exist_ok=True)
    tokenizer.save(run.tokenizer)
    kept = f" The old files are in {old}." if old.exists() else ""
    log.warning(f"{run.tokenizer} was lost or damaged, and is restored from the data's tokenizer.{kept}")


def _holds(folder: Path, tokenizer: Tokenizer) -> bool:
    """Tell whether a folder holds this tokenizer. Its settings only have to be readable, since a user may edit them."""
    definition, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    with ignore(FileNotFoundError, UserError):
        files.read_json(settings)
        if definition.read_bytes() == tokenizer.definition.encode():
            return True
        # Another version of the library may have written it in another way.
        return load_tokenizer(str(folder.absolute())).definition == tokenizer.definition
    return False


def _has_manifest_file(run: RunFolder) -> bool:
    with ignore(FileNotFoundError, UserError):
        files.read_json(run.manifest_file)
        return True
    return False


def _rebuild_manifest(run: RunFolder) -> RunManifest:
    """Build the manifest of a run without a checkpoint that has a copy. Those of earlier versions have none."""
    config = load_config(run.config_file)
    if not config.is_stock:  # only run.json says which of the files in code/ may run
        raise UserError(
            f"{run.manifest_file} is lost, and this run's own code cannot be used without it. Restore it from a copy."
        )
    corpus = open_corpus(config.data)
    tokenizer = corpus.tokenizer
    if tokenizer is None and run.tokenizer.is_dir():
        tokenizer = load_tokenizer(str(run.tokenizer.absolute()))
    return make_manifest(config, corpus, tokenizer)
