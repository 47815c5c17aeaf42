"""The folder RUN/code, which holds the run's copy of each file that its settings name."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.config import Config
from rankwise.core import files
from rankwise.core.console import log, printable
from rankwise.core.sources import Source
from rankwise.core.user_code import CodeSpec, parse_spec
from rankwise.errors import UserError, ignore
from rankwise.own_code import trust
from rankwise.recipe import ARGUMENT_PREFIXES
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import KeptFiles, RunManifest

HF_CONFIG = "model.hf_config"
CODE_KEYS = ("model.code", "optim.code", "train.loss")
FOLDERS = {"model.code": "model", "optim.code": "optimizer", "train.loss": "loss", HF_CONFIG: "hf_config"}
MAX_SIGNATURES = 8  # one for each home from which the run was trained


def runnable_config(run: RunFolder, *, trust_code: bool, signatures: Sequence[str] = ()) -> Config:
    """Return a run's settings with its code and model.hf_config pointing at the run's own copies.

    Raise UserError if the run has code, is not the user's own, and `trust_code` is false. `signatures` may hold one
    that `sign_code` made when the user trusted this run.
    """
    manifest = run.manifest()
    if not trust_code:
        require_trust(run, manifest, signatures)
    check_copy(run, manifest)
    return point_at_copy(manifest.config, manifest.code, run.code)


def sign_code(manifest: RunManifest) -> str | None:
    """Return proof that this user trusts a run's code, for a job that loads it later. It may be stored anywhere."""
    return trust.sign(_describe_signed(manifest))


def list_specs(config: Config) -> dict[str, str]:
    """Return the settings that name code to run."""
    settings = config.flat()
    return {key: settings[key] for key in CODE_KEYS if settings[key]}


def list_arguments(config: Config) -> dict[str, Any]:
    """Return the settings that are passed to the user's code."""
    return {key: value for key, value in config.flat().items() if key.startswith(ARGUMENT_PREFIXES)}


def name_in(key: str, config: Config) -> str | None:
    """Return the NAME in a setting's FILE.py:NAME, or None if it has none."""
    spec = list_specs(config).get(key)
    return parse_spec(spec).name if spec else None


def require_trust(run: RunFolder, manifest: RunManifest, signatures: Sequence[str] = ()) -> None:
    """Refuse a run that has code which this user has not signed."""
    specs = list_specs(manifest.config)
    if not specs or trust.is_signed(_describe_signed(manifest), [*manifest.signatures, *signatures]):
        return
    settings = printable(", ".join(f"{key}={spec}" for key, spec in specs.items()))
    to_read = f"{run.manifest_file} and the files in {run.code}" if manifest.code else run.manifest_file
    raise UserError(
        f"{run.path} has Python code ({settings}), and it was not trained from your account on this system. "
        f"Such code can do all that you can do. Read {to_read}. If you trust them, add --trust-code "
        "(in Python, trust_code=True)."
    )


def point_at_copy(config: Config, kept: Mapping[str, KeptFiles], folder: Path) -> Config:
    """Return the settings with the paths of the copies in `folder`."""
    settings = config.flat()
    for key, copy in kept.items():
        if key not in FOLDERS or not settings[key]:
            continue
        place = folder.absolute() / copy.folder
        value = str(place)
        if key != HF_CONFIG:
            value = str(CodeSpec(str(place / copy.entry), parse_spec(settings[key]).name))
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def check_copy(run: RunFolder, manifest: RunManifest) -> None:
    """Refuse a run whose copy is not the one that run.json describes."""
    for key, spec in list_specs(manifest.config).items():
        if key not in manifest.code and parse_spec(spec).file:
            raise UserError(f"{run.manifest_file} lists no copy of {key}={printable(spec)}. Restore it from a copy.")
    damage = _find_damage(run.code, manifest.code)
    if damage:
        raise UserError(
            f"{damage}, but a run's copy of its code must stay as it was. Undo that, or give the original code again "
            "to `rankwise train`. To train other code, give another --out."
        )


def read_copy(run: RunFolder, copy: KeptFiles) -> Source:
    """Read the files that a run keeps for one setting. Leave out any that are missing."""
    source = Source(copy.entry)
    for name in copy.files:
        file = run.code.absolute() / copy.folder / name
        with ignore(FileNotFoundError):
            source.files[name] = file.read_bytes()
            source.origins[name] = file
    return source


def digest_files(source: Source) -> dict[str, str]:
    """Return the SHA-256 of each file."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(source.files.items())}


@dataclass(frozen=True)
class RunCode:
    """All files that a run keeps, in memory. So what is checked is written, whatever the user edits meanwhile."""

    sources: dict[str, Source]  # by the key of the setting

    def describe(self) -> dict[str, KeptFiles]:
        """Return what run.json records. Settings that share a file share a folder, so the file is imported once."""
        kept: dict[str, KeptFiles] = {}
        for key, source in self.sources.items():
            digests = digest_files(source)
            folder = _find_shared_folder(kept, digests) or FOLDERS[key]
            kept[key] = KeptFiles(folder=folder, entry=source.entry, files=digests)
        return kept

    def write(self, folder: Path) -> None:
        """Make `folder` hold these files, unless it does already."""
        kept = self.describe()
        if _find_damage(folder, kept):
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            for file, content in self._list_files(partial):
                file.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomic(file, content)
            shutil.rmtree(folder, ignore_errors=True)
            files.publish(partial, folder)

    def _list_files(self, folder: Path) -> Iterator[tuple[Path, bytes]]:
        for key, copy in self.describe().items():
            for name, content in self.sources[key].files.items():
                yield folder / copy.folder / name, content

    def restore_paths(self, message: str, config: Config, folder: Path) -> str:
        """Put the user's own paths into a message about a copy in `folder`."""
        message = message.replace(str(folder / FOLDERS[HF_CONFIG]), str(config.model.hf_config))
        for key, copy in self.describe().items():
            source = self.sources[key]
            for name, origin in source.origins.items():
                message = message.replace(str(folder / copy.folder / name), str(origin))
            message = message.replace(str(folder / copy.folder), str(source.origins[source.entry].parent))
        return message


def store(run: RunFolder, manifest: RunManifest, code: RunCode) -> None:
    """Write a run's signed manifest and its copy of the code."""
    if not manifest.code and has_copy(run):
        shutil.rmtree(run.code, ignore_errors=True)
    files.write_json(run.manifest_file, _add_signature(run, manifest).model_dump(mode="json"))
    code.write(run.code)


def has_copy(run: RunFolder) -> bool:
    """Tell whether RUN/code is the run's, and not a folder of the user's that has the same name."""
    with ignore(UserError):
        return bool(run.manifest().code)
    return False


def _add_signature(run: RunFolder, manifest: RunManifest) -> RunManifest:
    """Sign the code of a manifest that is about to replace the run's. Other homes' signatures of that code stay."""
    if not list_specs(manifest.config):
        return manifest
    signatures = []
    with ignore(UserError):
        earlier = run.manifest()
        if _describe_signed(earlier) == _describe_signed(manifest):
            signatures = earlier.signatures
    signature = sign_code(manifest)
    if signature and signature not in signatures:
        signatures = [*signatures, signature][-MAX_SIGNATURES:]
    if not signatures:
        log.warning(f"{trust.key_file()} cannot be read or written, so later commands on this run need --trust-code.")
    return manifest.model_copy(update={"signatures": signatures})


def _describe_signed(manifest: RunManifest) -> dict[str, Any]:
    """Return all that decides which code a run executes."""
    return {
        "specs": list_specs(manifest.config),
        "arguments": list_arguments(manifest.config),
        "files": {key: copy.model_dump() for key, copy in manifest.code.items()},
    }


def _find_shared_folder(kept: Mapping[str, KeptFiles], digests: dict[str, str]) -> str | None:
    """Return a folder that has some of these files already, and no other file under any of their names."""
    for folder in dict.fromkeys(copy.folder for copy in kept.values()):
        present = {
            name: digest for copy in kept.values() if copy.folder == folder for name, digest in copy.files.items()
        }
        shared = present.keys() & digests.keys()
        if shared and all(present[name] == digests[name] for name in shared):
            return folder
    return None


def _find_damage(folder: Path, kept: Mapping[str, KeptFiles]) -> str:
    """Describe a file in `folder` that is not as recorded. Return "" if there is none."""
    if not kept:
        return ""
    recorded = {folder / copy.folder / name: digest for copy in kept.values() for name, digest in copy.files.items()}
    for file, digest in recorded.items():
        if not file.is_file():
            return f"{file} is missing"
        if files.sha256(file) != digest:
            return f"{file} was changed"
    # Another module could take the place of a library that the code imports. Linked folders could hide one.
    for file in folder.rglob("*"):
        if file not in recorded and (file.suffix == ".py" or file.is_symlink()):
            return f"{file} was added"
    return ""
